#include "fused/launcher.hpp"

namespace kingpost::detail {
namespace {

bool can_run(const NormVariant& variant, const NormWork& work, int ranks) {
  const bool has_hops = variant.relayed == work.call.plan.relayed;
  if (variant.packets != work.launch.packets.has_value()) return false;
  if (variant.is_general()) return has_hops || !variant.packets;
  return has_hops && work.is_aligned &&
         (variant.ranks == 2 ? ranks == 2 : ranks <= variant.ranks) &&
         static_cast<int>(work.norm.shape.held) <= variant.held;
}

}  // namespace

FusedLauncher::FusedLauncher(const Launcher& launcher)
    : launcher_(launcher),
      interleaved_(interleaved_kernels()),
      norm_{norm_kernels<DataType::bfloat16>(), norm_kernels<DataType::float16>(),
            norm_kernels<DataType::float32>()} {
  load_kernel(interleaved_.packets);
  load_kernel(interleaved_.streaming);
  for (const NormKernels& kernels : norm_) {
    for (const void* const kernel : kernels) {
      if (kernel != nullptr) load_kernel(kernel);
    }
  }
}

void FusedLauncher::launch(const Workspace& workspace, const InterleavedWork& work,
                           cudaStream_t stream) const {
  InterleavedArguments arguments = {workspace, work.call, work.interleave, {}};
  void* pointer = &arguments;
  start_kernel(work.launch.packets ? interleaved_.packets : interleaved_.streaming, &pointer,
               {work.launch.blocks, work.launch.threads, 0, launcher_.overlaps(work.call.plan)},
               stream);
}

void FusedLauncher::launch(const Workspace& workspace, const NormWork& work,
                           cudaStream_t stream) const {
  const NormKernels& kernels = norm_[static_cast<std::size_t>(work.call.signature.type)];
  std::size_t index = 0;
  while (kernels[index] == nullptr || !can_run(norm_variants[index], work, workspace.size)) ++index;
  NormArguments arguments = {workspace, work.norm, work.call, {}};
  if (work.launch.packets && work.call.plan.relayed && !norm_variants[index].is_general()) {
    arguments.route = {Flow(work.call, workspace.rank, true), workspace.rank, workspace.size};
  }
  void* pointer = &arguments;
  start_kernel(kernels[index], &pointer,
               {work.launch.blocks, work.launch.threads, 0, launcher_.overlaps(work.call.plan)},
               stream);
}

}  // namespace kingpost::detail
