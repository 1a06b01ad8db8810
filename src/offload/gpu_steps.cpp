// Launches the steps' kernels.
#include "backend/cuda/kernel_launch.hpp"
#include "offload/steps.hpp"

namespace kingpost::detail::offload {

void run_on_gpu(const Step& step, int blocks, bool overlaps, Site site) {
  const Gpu gpu = Gpu::open(site.gpu);
  const OnGpu guard(gpu);
  const void* const kernel = step_kernel(step.index());
  void* arguments =
      const_cast<void*>(std::visit([](const auto& each) -> const void* { return &each; }, step));
  start_kernel(
      kernel, &arguments,
      {blocks, step_warps * block_lanes, 0, overlaps && architecture_of(kernel, gpu) >= 90},
      site.stream);
}

void copy_on_gpu(std::byte* to, const std::byte* from, std::size_t bytes, Site site) {
  const OnGpu guard(Gpu::open(site.gpu));
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, site.stream), "fetch weights");
}

void wait_on_gpu(CUevent_st* event, Site site) {
  const OnGpu guard(Gpu::open(site.gpu));
  check(cudaStreamWaitEvent(site.stream, event), "wait for the experts that were read ahead");
}

}  // namespace kingpost::detail::offload
