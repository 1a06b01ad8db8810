// What the lanes of a whole warp do together. A CPU's warp has one lane.
#pragma once

#include <cstdint>

#include "kingpost/detail/bits.hpp"

namespace kingpost::detail {

/// Of the lanes that offer the same value: how many come before this one, and how many there are.
struct Alike {
  int before;
  int count;
};

#ifdef __CUDACC__
inline namespace gpu_warp {

KINGPOST_INLINE int lane() { return static_cast<int>(threadIdx.x) % warp_width; }
/// Orders the lanes' accesses to memory.
KINGPOST_INLINE void sync_warp() { __syncwarp(); }

/// Lane numbers wrap round.
KINGPOST_INLINE std::uint32_t from_lane(std::uint32_t offered, int source) {
  return __shfl_sync(~0U, offered, source);
}

KINGPOST_INLINE std::uint32_t sum_before(std::uint32_t offered) {
  std::uint32_t sum = offered;
  KINGPOST_UNROLL
  for (int distance = 1; distance < warp_width; distance *= 2) {
    const std::uint32_t earlier = __shfl_up_sync(~0U, sum, distance);
    if (lane() >= distance) sum += earlier;
  }
  return sum - offered;
}

#if __CUDA_ARCH__ >= 800
KINGPOST_INLINE std::uint32_t warp_max(std::uint32_t offered) {
  return __reduce_max_sync(~0U, offered);
}
KINGPOST_INLINE std::uint32_t warp_sum(std::uint32_t offered) {
  return __reduce_add_sync(~0U, offered);
}
#else
KINGPOST_INLINE std::uint32_t warp_max(std::uint32_t offered) {
  for (int bit = 1; bit < warp_width; bit *= 2) {
    offered = larger(offered, __shfl_xor_sync(~0U, offered, bit));
  }
  return offered;
}
KINGPOST_INLINE std::uint32_t warp_sum(std::uint32_t offered) {
  return from_lane(sum_before(offered) + offered, warp_width - 1);
}
#endif

KINGPOST_INLINE Alike find_alike(int offered) {
  const unsigned lanes = __match_any_sync(~0U, offered);
  return {__popc(lanes & ((1U << lane()) - 1)), __popc(lanes)};
}

/// For a word that only this block touches. Returns what it held.
KINGPOST_INLINE std::uint32_t add(std::uint32_t* count, std::uint32_t more) {
  return atomicAdd(count, more);
}

}  // namespace gpu_warp
#else
inline namespace cpu_warp {

inline int lane() { return 0; }
inline void sync_warp() {}
inline std::uint32_t from_lane(std::uint32_t offered, int /*source*/) { return offered; }
inline std::uint32_t sum_before(std::uint32_t /*offered*/) { return 0; }
inline std::uint32_t warp_max(std::uint32_t offered) { return offered; }
inline std::uint32_t warp_sum(std::uint32_t offered) { return offered; }
inline Alike find_alike(int /*offered*/) { return {0, 1}; }
inline std::uint32_t add(std::uint32_t* count, std::uint32_t more) {
  return (*count += more) - more;
}

}  // namespace cpu_warp
#endif

/// For a whole warp.
template <class Team>
KINGPOST_INLINE int warp_of(const Team& team) {
  // Asking a lane tells a GPU's compiler that all agree, so that it does not guard against their
  // parting.
  return static_cast<int>(from_lane(team.thread() / warp_width, 0));
}

template <class Team>
KINGPOST_INLINE int warps_of(const Team& team) {
  return team.threads() / warp_width;
}

/// Calls `visit(i)` for each i below `count`, on one thread each.
template <class Team, class Visit>
KINGPOST_INLINE void on_threads(const Team& team, int count, Visit visit) {
  KINGPOST_NO_UNROLL
  for (int i = team.thread(); i < count; i += team.threads()) visit(i);
}

/// The same on one whole warp each.
template <class Team, class Visit>
KINGPOST_INLINE void on_warps(const Team& team, int count, Visit visit) {
  KINGPOST_NO_UNROLL
  for (int i = warp_of(team); i < count; i += warps_of(team)) visit(i);
}

/// For a whole warp: calls `take(i, sum of size(j) for j below i)` for each i below `count`, and
/// returns the sum of all.
template <class Size, class Take>
KINGPOST_INLINE std::uint32_t scan(int count, Size size, Take take) {
  std::uint32_t total = 0;
  KINGPOST_NO_UNROLL
  for (int first = 0; first < count; first += warp_width) {
    const int i = first + lane();
    const std::uint32_t own = i < count ? size(i) : 0;
    const std::uint32_t before = sum_before(own);
    if (i < count) take(i, total + before);
    total += from_lane(before + own, warp_width - 1);
  }
  return total;
}

}  // namespace kingpost::detail
