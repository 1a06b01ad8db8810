// A new atom is a mechanism that moves one aligned tile for a warp. This one marks what it copies
// as the first to leave the cache, so that a transfer beside a computation evicts less of its data.
// TiledAtom deals out the tiles and handles ragged edges, and the protocol is not touched.
#include "ranks.cuh"

namespace {

namespace device = kingpost::device;
namespace experimental = kingpost::experimental;

constexpr int ranks = 2;
constexpr int warps = 8;
constexpr std::size_t count = 300'000;

__device__ unsigned tiles_copied;

/// It inherits how the sources of a reduction are fetched.
struct EvictFirstMechanism : experimental::RegisterMechanism {
  using RegisterMechanism::RegisterMechanism;

  /// For the whole warp. `bytes` is a multiple of 16, up to `copy_tile_bytes`.
  __device__ static void copy(const std::byte* source, std::byte* destination,
                              std::uint32_t bytes) {
    const unsigned lane = device::this_warp().thread();
    uint4 vectors[batch_rows] = {};
#pragma unroll
    for (unsigned row = 0, at = lane; row < batch_rows; ++row, at += 32) {
      if (at < bytes / sizeof(uint4))
        vectors[row] = __ldcs(reinterpret_cast<const uint4*>(source) + at);
    }
#pragma unroll
    for (unsigned row = 0, at = lane; row < batch_rows; ++row, at += 32) {
      if (at >= bytes / sizeof(uint4)) break;
      const uint4 v = vectors[row];
      asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(destination + at * sizeof v),
                   "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                   : "memory");
    }
    if (lane == 0) atomicAdd(&tiles_copied, 1);
  }
};

using EvictFirstAtom = experimental::TiledAtom<EvictFirstMechanism>;

__global__ void all_gather(device::Handle handle, const int* x, int* out) {
  __shared__ experimental::AtomScratch<EvictFirstAtom, warps> atom;
  __shared__ device::CollectiveScratch scratch;
  device::Port port(handle, device::this_block(), atom);
  port.all_gather(0, scratch, x, out, count);
}

}  // namespace

int main() {
  return example::run(ranks, [](example::Rank& rank) {
    const kingpost::Channels channels = rank.comm.channels(1);
    const int* const x =
        rank.buffer<int>(count, [&](std::size_t i) { return rank.comm.rank() * count + i; });
    int* const out = rank.buffer<int>(ranks * count, [](std::size_t) { return -1; });
    void* tiles = nullptr;
    example::check(cudaGetSymbolAddress(&tiles, tiles_copied));
    all_gather<<<1, warps * 32, 0, rank.stream>>>(channels.handle(), x, out);
    return rank.holds(out, ranks * count, [](std::size_t i) { return i; }) &&
           rank.read(static_cast<unsigned*>(tiles), 1)[0] > 0;
  });
}
