// A function applied in registers, between the sum and its one rounding. Here gradients are
// unscaled and clipped. Their sum would overflow fp16, but is never stored.
#include <cuda_fp16.h>

#include <algorithm>

#include "ranks.cuh"

namespace {

namespace device = kingpost::device;

constexpr int ranks = 4;
constexpr int blocks = 8;
constexpr std::size_t slice = 40'000;
constexpr float loss_scale = 1024;
constexpr float limit = 100;

__global__ void reduce_gradients(device::Handle handle, __half* gradients, float inverse_scale) {
  __shared__ device::CollectiveScratch scratch;
  device::Port port(handle, device::this_block());
  const auto unscale_and_clip = [=](float sum) {
    return fminf(fmaxf(sum * inverse_scale, -limit), limit);
  };
  __half* const own = gradients + blockIdx.x * slice;
  port.all_reduce(static_cast<int>(blockIdx.x), scratch, own, own, slice,
                  kingpost::experimental::then(device::Sum(), unscale_and_clip));
}

float gradient(std::size_t index) { return static_cast<float>(index % 81) - 40; }

}  // namespace

int main() {
  return example::run(ranks, [](example::Rank& rank) {
    const kingpost::Channels channels = rank.comm.channels(blocks);
    __half* const gradients =
        rank.buffer<__half>(blocks * slice, [](std::size_t i) { return gradient(i) * loss_scale; });
    reduce_gradients<<<blocks, 256, 0, rank.stream>>>(channels.handle(), gradients, 1 / loss_scale);
    return rank.holds(gradients, blocks * slice,
                      [](std::size_t i) { return std::clamp(ranks * gradient(i), -limit, limit); });
  });
}
