// The teams and atoms of a GPU.
#pragma once

#include <type_traits>

#include "kingpost/atom/bulk.cuh"
#include "kingpost/atom/cp_async.cuh"
#include "kingpost/atom/plain.hpp"
#include "kingpost/atom/registers.cuh"
#include "kingpost/detail/architecture.cuh"
#include "kingpost/detail/team.cuh"

namespace kingpost::detail {

/// Warps are formed in this order, whatever the block's shape.
KINGPOST_INLINE int thread_in_block() {
  return static_cast<int>(threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z));
}
KINGPOST_INLINE int threads_in_block() {
  return static_cast<int>(blockDim.x * blockDim.y * blockDim.z);
}

/// Whether the warps' atoms reach `address`: not in shared memory, or on a thread's stack.
/// nvcc 13.0 fails on `__isGlobal` for some pointers that are loaded from memory.
KINGPOST_INLINE bool lies_in_global_memory(const void* address) {
  int result;
  asm("{ .reg .pred p; isspacep.global p, %1; selp.s32 %0, 1, 0, p; }"
      : "=r"(result)
      : "l"(address));
  return result != 0;
}

KINGPOST_INLINE bool is_private_to_thread(const void* address) {
  int result;
  asm("{ .reg .pred p; isspacep.local p, %1; selp.s32 %0, 1, 0, p; }"
      : "=r"(result)
      : "l"(address));
  return result != 0;
}

using WarpAtom = RegisterAtom;

/// `Atom` from `Architecture` on, with the same scratch everywhere.
template <class Atom, int Architecture>
struct WhereCompiled
    : std::conditional_t<(compiled_architecture >= Architecture), Atom, RegisterAtom> {
  using Base = std::conditional_t<(compiled_architecture >= Architecture), Atom, RegisterAtom>;
  static constexpr std::uint32_t warp_scratch_bytes = Atom::warp_scratch_bytes;

  KINGPOST_INLINE explicit WhereCompiled(std::byte* warp_scratch) : Base(warp_scratch) {}
};

}  // namespace kingpost::detail

namespace kingpost::device {

class ThisWarp {
 public:
  static constexpr bool has_whole_warps = true;

  KINGPOST_INLINE static int thread() { return detail::thread_in_block() % detail::warp_width; }
  KINGPOST_INLINE static int threads() { return detail::warp_width; }
  KINGPOST_INLINE static void sync() { __syncwarp(); }
  KINGPOST_INLINE static bool all(bool vote) {
    sync();
    return detail::all_in_warp(vote);
  }
  KINGPOST_INLINE static bool exists() {
    return detail::thread_in_block() - thread() + threads() <= detail::threads_in_block();
  }
};

class Warps : private detail::WarpsTeam {
 public:
  static constexpr bool has_whole_warps = true;

  KINGPOST_INLINE Warps(int first, int count, int barrier)
      : WarpsTeam(detail::thread_in_block() - first * detail::warp_width,
                  count * detail::warp_width, 0, 1, barrier),
        exists_(first >= 0 && count > 0 &&
                count <= detail::threads_in_block() / detail::warp_width - first && barrier >= 1 &&
                barrier < barrier_count && thread() >= 0 && thread() < threads()) {}

  using WarpsTeam::all;
  using WarpsTeam::sync;
  using WarpsTeam::thread;
  using WarpsTeam::threads;
  [[nodiscard]] KINGPOST_INLINE bool exists() const { return exists_; }

 private:
  static constexpr int barrier_count = 16;
  bool exists_;
};

class ThisBlock {
 public:
  static constexpr bool has_whole_warps = true;

  KINGPOST_INLINE static int thread() { return detail::thread_in_block(); }
  KINGPOST_INLINE static int threads() { return detail::threads_in_block(); }
  KINGPOST_INLINE static void sync() { detail::BlockTeam::sync(); }
  KINGPOST_INLINE static bool all(bool vote) { return detail::BlockTeam::all(vote); }
  KINGPOST_INLINE static bool exists() { return threads() % detail::warp_width == 0; }
};

/// All 32 threads of the calling warp.
KINGPOST_INLINE ThisWarp this_warp() { return {}; }
/// `count` warps of the block from warp `first` on, the caller's among them. They meet at the named
/// barrier `barrier`, from 1 to 15, which nothing else may use meanwhile.
KINGPOST_INLINE Warps warps(int first, int count, int barrier) { return {first, count, barrier}; }
/// The only team that calls `__syncthreads`. The block's size must be a multiple of 32.
KINGPOST_INLINE ThisBlock this_block() { return {}; }

}  // namespace kingpost::device

namespace kingpost::experimental {

// Atoms, for an AtomScratch. docs/device.md says how to write another. Code for a GPU that lacks a
// mechanism moves through registers instead, so one source serves all.
using detail::RegisterAtom;
struct CpAsyncAtom : detail::WhereCompiled<detail::CpAsyncAtom, 800> {
  using WhereCompiled::WhereCompiled;
};
struct BulkAtom : detail::WhereCompiled<detail::BulkAtom, 900> {
  using WhereCompiled::WhereCompiled;
};
using detail::RegisterMechanism;
using detail::TiledAtom;

}  // namespace kingpost::experimental
