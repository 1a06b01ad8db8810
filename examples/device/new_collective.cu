// A new collective is a declaration. This one hands a cache over from two prefill ranks to two
// decode ranks: each decode rank gets its part from every prefill rank. It comes with all three
// modes, deadlines and mismatch checks, like the built-in ones.
#include "ranks.cuh"

namespace {

namespace device = kingpost::device;
using kingpost::experimental::Declaration;
using kingpost::experimental::Layout;

constexpr int ranks = 4;
constexpr int prefill_ranks = 2;
constexpr int blocks = 4;
constexpr std::size_t slice = 50'000;
constexpr std::size_t part = blocks * slice;

__global__ void hand_over(device::Handle handle, const int* x, int* out) {
  constexpr Declaration declaration = {.input = Layout::parts,
                                       .output = Layout::parts,
                                       .senders = {0, prefill_ranks},
                                       .receivers = {prefill_ranks, ranks - prefill_ranks}};
  __shared__ device::CollectiveScratch scratch;
  device::Port port(handle, device::this_block());
  // Each block takes a slice of every part, on a channel of its own.
  const std::size_t first = blockIdx.x * slice;
  port.run(declaration, static_cast<int>(blockIdx.x), scratch, x + first, out + first,
           {slice, part});
}

std::size_t element(std::size_t sender, std::size_t index) {
  return sender * ranks * part + index + 1;
}

}  // namespace

int main() {
  return example::run(ranks, [](example::Rank& rank) {
    const std::size_t self = rank.comm.rank();
    const kingpost::Channels channels = rank.comm.channels(blocks);
    const int* const x =
        rank.buffer<int>(ranks * part, [&](std::size_t i) { return element(self, i); });
    int* const out = rank.buffer<int>(ranks * part, [](std::size_t) { return 0; });
    hand_over<<<blocks, 256, 0, rank.stream>>>(channels.handle(), x, out);
    return rank.holds(out, ranks * part, [&](std::size_t i) {
      const bool arrives = self >= prefill_ranks && i / part < prefill_ranks;
      return arrives ? element(i / part, self * part + i % part) : 0;
    });
  });
}
