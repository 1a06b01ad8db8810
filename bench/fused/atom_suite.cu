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

constexpr int block_warps = 16;
constexpr int source_limit = 8;
constexpr std::size_t total_count = std::size_t{32} << 20;

template <class Atom>
using Scratch = experimental::AtomScratch<Atom, block_warps>;

/// The sources lie back to back. One source is copied.
template <class Atom>
__global__ __launch_bounds__(block_warps * 32) void move(__nv_bfloat16* to,
                                                         const __nv_bfloat16* from, int sources) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ const __nv_bfloat16* addresses[source_limit];
  const std::size_t count = total_count / sources;
  if (static_cast<int>(threadIdx.x) < sources) addresses[threadIdx.x] = from + threadIdx.x * count;
  device::Mover mover(device::this_block(), *reinterpret_cast<Scratch<Atom>*>(shared));
  if (sources == 1) {
    mover.copy(to, from, count);
  } else {
    mover.reduce(to, addresses, sources, count);
  }
}

template <class Atom>
bool time_atom(TimedRank& rank, const char* name, __nv_bfloat16* to, const __nv_bfloat16* ones) {
  cudaFuncSetAttribute(move<Atom>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       sizeof(Scratch<Atom>));
  std::printf("%-9s", name);
  bool right = true;
  for (const int sources : {1, 2, 4, source_limit}) {
    rank.executor().poison(to, 2 * total_count);
    const double microseconds = rank.time(2 * total_count, [&] {
      move<Atom><<<1, block_warps * 32, sizeof(Scratch<Atom>), rank.executor().stream()>>>(to, ones,
                                                                                           sources);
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
  std::printf(
      "GB/s read by one block of 512 threads.\natom          copy sum of 2 sum of 4 sum of 8\n");
  bool right = false;
  TimedRank::run(1, settings.repeats, [&](TimedRank& rank) {
    auto* const to = reinterpret_cast<__nv_bfloat16*>(rank.allocate(2 * total_count));
    auto* const ones = reinterpret_cast<__nv_bfloat16*>(rank.allocate(2 * total_count));
    rank.executor().upload(ones, std::vector<__nv_bfloat16>(total_count, 1.0F).data(),
                           2 * total_count);
    right = time_atom<experimental::RegisterAtom>(rank, "registers", to, ones);
    cudaFuncAttributes compiled = {};
    cudaFuncGetAttributes(&compiled, move<experimental::RegisterAtom>);
    if (compiled.ptxVersion >= 80)
      right = time_atom<experimental::CpAsyncAtom>(rank, "cp_async", to, ones) && right;
    if (compiled.ptxVersion >= 90)
      right = time_atom<experimental::BulkAtom>(rank, "bulk", to, ones) && right;
  });
  return right;
}

}  // namespace kingpost::bench
