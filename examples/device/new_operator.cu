// A new reduction operator is a function of two values. This one keeps the value of the largest
// magnitude, and the lower rank's in a tie: ranks are always combined in order.
#include "ranks.cuh"

namespace {

namespace device = kingpost::device;

constexpr int ranks = 3;
constexpr std::size_t count = 100'000;

struct LargestMagnitude {
  __device__ float operator()(float total, float next) const {
    return fabsf(next) > fabsf(total) ? next : total;
  }
};

__global__ void all_reduce(device::Handle handle, float* x, std::size_t length) {
  __shared__ device::CollectiveScratch scratch;
  device::Port port(handle, device::this_block());
  port.all_reduce(0, scratch, x, x, length, LargestMagnitude());
}

float element(int rank, std::size_t index) {
  return static_cast<float>(index * (rank + 2) % 7) - 3;
}

float expected(std::size_t index) {
  float best = 0;
  for (int rank = ranks - 1; rank >= 0; --rank) {
    if (std::abs(element(rank, index)) >= std::abs(best)) best = element(rank, index);
  }
  return best;
}

}  // namespace

int main() {
  return example::run(ranks, [](example::Rank& rank) {
    const kingpost::Channels channels = rank.comm.channels(1);
    bool right = true;
    // A short call travels as packets and a long one is staged. The operator serves both.
    for (const std::size_t length : {std::size_t{100}, count}) {
      float* const x =
          rank.buffer<float>(length, [&](std::size_t i) { return element(rank.comm.rank(), i); });
      all_reduce<<<1, 256, 0, rank.stream>>>(channels.handle(), x, length);
      right = rank.holds(x, length, expected) && right;
    }
    return right;
  });
}
