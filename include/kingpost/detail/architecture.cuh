// The GPU generation that this pass of the compiler is for.
#pragma once

namespace kingpost::detail {

/// 900 for sm_90, and 0 in the pass for the host.
#ifdef __CUDA_ARCH__
constexpr int compiled_architecture = __CUDA_ARCH__;
#else
constexpr int compiled_architecture = 0;
#endif

}  // namespace kingpost::detail
