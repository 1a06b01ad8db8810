// The steps' kernels, in the order of their lists.
#pragma once

#include <cstdint>
#include <span>

namespace kingpost::detail::mixture {

struct Kernel {
  const void* entry;
  /// A block's shared memory, over its warps.
  std::uint32_t warp_scratch_bytes;
};

std::span<const Kernel> local_kernels();
std::span<const Kernel> group_kernels();

}  // namespace kingpost::detail::mixture
