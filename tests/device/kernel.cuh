// The kernel in which a team performs a script, while the block's other threads stand by.
#pragma once

#include "device/interpreter.hpp"

namespace kingpost::test {

inline constexpr int block_warps = 4;

template <TeamKind Kind>
__device__ auto make_team() {
  if constexpr (Kind == TeamKind::thread) {
    return device::this_thread();
  } else if constexpr (Kind == TeamKind::warp) {
    return device::this_warp();
  } else if constexpr (Kind == TeamKind::block) {
    return device::this_block();
  } else {
    return device::warps(1, Kind == TeamKind::warps ? 3 : block_warps, 7);
  }
}

__device__ inline bool is_member(TeamKind kind, int thread) {
  if (kind == TeamKind::thread) return thread == 37;
  return kind == TeamKind::warp ? thread / 32 == 2 : kind == TeamKind::block || thread >= 32;
}

/// `Atom` is void for the team's usual one.
template <Repertoire Verbs, TeamKind Kind, class Atom>
__global__ __launch_bounds__(block_warps * 32) void script_kernel(Script script) {
  __shared__ Stage<Verbs> stage;
  __shared__ int ended;
  const int thread = device::this_block().thread();
  const auto block = static_cast<int>(blockIdx.x);
  if (thread == 0) ended = 0;
  __syncthreads();
  if (!is_member(Kind, thread)) {
    // A team that called __syncthreads would wait for these until they gave up.
    constexpr std::uint64_t limit_ns = 30'000'000'000;
    for (const std::uint64_t start_ns = detail::clock_ns(); atomicAdd(&ended, 0) == 0;
         __nanosleep(2000)) {
      if (detail::clock_ns() - start_ns < limit_ns) continue;
      detail::fetch_or(script.outcomes, bystanders_held_up);
      break;
    }
    return;
  }
  if constexpr (std::is_void_v<Atom>) {
    device::Port port(script.handle, make_team<Kind>());
    perform_script(port, script, block, stage);
  } else {
    __shared__ experimental::AtomScratch<Atom, block_warps> scratch;
    device::Port port(script.handle, make_team<Kind>(), scratch);
    perform_script(port, script, block, stage);
  }
  atomicExch(&ended, 1);
}

template <Repertoire Verbs, TeamKind Kind, class Atom = void>
const void* script_entry() {
  return reinterpret_cast<const void*>(script_kernel<Verbs, Kind, Atom>);
}

}  // namespace kingpost::test
