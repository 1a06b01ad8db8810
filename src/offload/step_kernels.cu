// The steps on a GPU.
#include <array>

#include "kingpost/detail/team.cuh"
#include "offload/steps.hpp"

namespace kingpost::detail::offload {
namespace {

template <class Arguments>
__global__ __launch_bounds__(
    step_warps* block_lanes,
    Arguments::resident_blocks) void offload_step_kernel(const __grid_constant__ Arguments step) {
  __shared__ typename Arguments::Scratch scratch;
  if constexpr (has_tensor_cores) step.run(BlockTeam(), scratch);
}

template <class... Steps>
auto kernels_of(const std::variant<Steps...>* /*list*/) {
  return std::array{reinterpret_cast<const void*>(offload_step_kernel<Steps>)...};
}

}  // namespace

const void* step_kernel(std::size_t index) {
  return kernels_of(static_cast<const Step*>(nullptr))[index];
}

}  // namespace kingpost::detail::offload
