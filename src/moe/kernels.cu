// The steps on a GPU.
#include <array>

#include "kingpost/detail/team.cuh"
#include "moe/kernels.hpp"
#include "moe/steps.hpp"

namespace kingpost::detail::mixture {
namespace {

template <class Step>
KINGPOST_INLINE typename Step::Scratch& scratch_of() {
  extern __shared__ __align__(16) std::byte step_scratch[];
  return *reinterpret_cast<typename Step::Scratch*>(step_scratch);
}

template <class Step>
__global__ __launch_bounds__(kernel_block_threads,
                             1) void moe_local_kernel(const __grid_constant__ Step step) {
  step.run(BlockTeam(), scratch_of<Step>());
}

template <class Step>
__global__ __launch_bounds__(kernel_block_threads,
                             1) void moe_group_kernel(const __grid_constant__ Workspace workspace,
                                                      const __grid_constant__ Call call,
                                                      const __grid_constant__ Step step) {
  step.run(workspace, call, BlockTeam(), scratch_of<Step>());
}

template <class Step, class Function>
Kernel describe(Function* kernel) {
  constexpr std::size_t bytes = sizeof(typename Step::Scratch);
  static_assert(bytes <= 64 << 10, "the shared memory of sm_75");
  constexpr std::size_t warps = kernel_block_threads / warp_width;
  return {reinterpret_cast<const void*>(kernel), (bytes + warps - 1) / warps};
}

template <class... Steps>
auto describe_local(StepList<Steps...> /*list*/) {
  return std::array{describe<Steps>(moe_local_kernel<Steps>)...};
}

template <class... Steps>
auto describe_group(StepList<Steps...> /*list*/) {
  return std::array{describe<Steps>(moe_group_kernel<Steps>)...};
}

}  // namespace

std::span<const Kernel> local_kernels() {
  static const auto kernels = describe_local(LocalSteps());
  return kernels;
}

std::span<const Kernel> group_kernels() {
  static const auto kernels = describe_group(GroupSteps());
  return kernels;
}

}  // namespace kingpost::detail::mixture
