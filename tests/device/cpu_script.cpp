// It is compiled with -ffast-math, which must change no result.
#include <thread>

#include "device/interpreter.hpp"

namespace kingpost::test {
namespace {

template <Repertoire Verbs>
void perform_block(const Script& script, int block) {
  Stage<Verbs> stage;
  device::Port port(script.handle, device::this_thread());
  perform_script(port, script, block, stage);
}

}  // namespace

void perform_on_cpu(Repertoire repertoire, const Script& script) {
  using enum Repertoire;
  const auto perform = std::array{perform_block<primitives>, perform_block<collectives>,
                                  perform_block<types>}[static_cast<int>(repertoire)];
  std::vector<std::jthread> threads;
  for (int block = 1; block < script.blocks; ++block) threads.emplace_back(perform, script, block);
  perform(script, 0);
}

}  // namespace kingpost::test
