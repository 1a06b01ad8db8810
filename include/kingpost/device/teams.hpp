// A team is the threads that make a call together, all with the same arguments.
#pragma once

#include <concepts>

#include "kingpost/atom/plain.hpp"

#ifdef __CUDACC__
#include "kingpost/device/teams.cuh"
#else
namespace kingpost::detail {
inline bool lies_in_global_memory(const void* /*address*/) { return true; }
inline bool is_private_to_thread(const void* /*address*/) { return false; }
using WarpAtom = PlainAtom;
}  // namespace kingpost::detail
#endif

namespace kingpost::device {

class ThisThread {
 public:
  /// On the CPU a thread is a whole warp.
  static constexpr bool has_whole_warps = detail::warp_width == 1;

  KINGPOST_INLINE static int thread() { return 0; }
  KINGPOST_INLINE static int threads() { return 1; }
  /// Atoms access buffers by types of their own, so the compiler must not move the user's past
  /// them.
  KINGPOST_INLINE static void sync() { asm volatile("" ::: "memory"); }
  KINGPOST_INLINE static bool all(bool vote) {
    sync();
    return vote;
  }
  KINGPOST_INLINE static bool exists() { return true; }
};

KINGPOST_INLINE ThisThread this_thread() { return {}; }

template <class T>
concept Team = requires {
  { T::has_whole_warps } -> std::convertible_to<bool>;
};

}  // namespace kingpost::device
