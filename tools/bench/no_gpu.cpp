// Takes the place of the GPU's files in a build without CUDA, where the flags admit no GPU.
#include <stdexcept>

#include "bare_endpoint.hpp"
#include "executor.hpp"

namespace kingpost::bench {
namespace {

[[noreturn]] void refuse(Device device) {
  throw std::logic_error("this build has no CUDA support and cannot use " + device.to_string());
}

}  // namespace

std::unique_ptr<Executor> make_gpu_executor(Device device, bool /*cold*/, bool /*eager*/) {
  refuse(device);
}
Endpoints make_bare_endpoints(Device device, int /*ranks*/) { refuse(device); }
GpuFacts gpu_facts(Device device) { refuse(device); }
void create_context(Device device) { refuse(device); }

}  // namespace kingpost::bench
