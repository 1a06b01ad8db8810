// What one SM moves with each atom, called as a user's kernel would. The data is larger than the
// L2 cache.
#include <cuda_bf16.h>

#include <algorithm>
#include <cstdio>

#include "fused/ranks.hpp"
#include "fused/suites.hpp"
#include "kingpost/device.cuh"

namespace kingpost::bench {
namespace {

constexpr int source_limit = 8;
constexpr std::size_t total_count = std::size_t{32} << 20;

/// The sources lie back to back. One source is copied.
template <class Atom, int Warps>
__global__ __launch_bounds__(Warps * 32) void move(__nv_bfloat16* to, const __nv_bfloat16* from,
                                                   int sources) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ const __nv_bfloat16* addresses[source_limit];
  const std::size_t count = total_count / sources;
  if (static_cast<int>(threadIdx.x) < sources) addresses[threadIdx.x] = from + threadIdx.x * count;
  device::Mover mover(device::this_block(),
                      *reinterpret_cast<experimental::AtomScratch<Atom, Warps>*>(shared));
  if (sources == 1) {
    mover.copy(to, from, count);
  } else {
    mover.reduce(to, addresses, sources, count);
  }
}

template <class Atom, int Warps>
bool time_atom(TimedRank& rank, const char* name, __nv_bfloat16* to, const __nv_bfloat16* ones) {
  constexpr std::size_t scratch_bytes = sizeof(experimental::AtomScratch<Atom, Warps>);
  if (cudaFuncSetAttribute(move<Atom, Warps>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                           scratch_bytes) != cudaSuccess) {
    std::printf("%-9s %5d %s\n", name, Warps, cudaGetErrorString(cudaGetLastError()));
    return true;
  }
  std::printf("%-9s %5d", name, Warps);
  bool right = true;
  for (const int sources : {1, 2, 4, source_limit}) {
    rank.executor().poison(to, 2 * total_count);
    const double microseconds = rank.time(2 * total_count, [&] {
      move<Atom, Warps>
          <<<1, Warps * 32, scratch_bytes, rank.executor().stream()>>>(to, ones, sources);
    });
    std::printf(" %8.1f", 2e-3 * total_count / microseconds);
    std::vector<__nv_bfloat16> got(total_count / sources);
    rank.executor().download(got.data(), to, 2 * got.size());
    right = right && std::ranges::all_of(
                         got, [&](float value) { return value == static_cast<float>(sources); });
  }
  std::printf("\n");
  return right;
}

}  // namespace

bool run_atom_suite(const FusedSettings& settings) {
  print_gpu_name();
  std::printf("GB/s read by one block.\natom      warps     copy sum of 2 sum of 4 sum of 8\n");
  bool right = false;
  TimedRank::run(1, settings.repeats, [&](TimedRank& rank) {
    auto* const to = reinterpret_cast<__nv_bfloat16*>(rank.allocate(2 * total_count));
    auto* const ones = reinterpret_cast<__nv_bfloat16*>(rank.allocate(2 * total_count));
    rank.executor().upload(ones, std::vector<__nv_bfloat16>(total_count, 1.0F).data(),
                           2 * total_count);
    using namespace experimental;
    right = time_atom<RegisterAtom, 16>(rank, "registers", to, ones) &&
            time_atom<RegisterAtom, 32>(rank, "registers", to, ones) &&
            time_atom<CpAsyncAtom, 16>(rank, "cp_async", to, ones) &&
            time_atom<CpAsyncAtom, 24>(rank, "cp_async", to, ones) &&
            time_atom<BulkAtom, 16>(rank, "bulk", to, ones) &&
            time_atom<BulkAtom, 24>(rank, "bulk", to, ones) &&
            time_atom<BulkAtom, 27>(rank, "bulk", to, ones);
  });
  return right;
}

}  // namespace kingpost::bench
