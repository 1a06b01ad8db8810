// The kernels that do not depend on an element type.
#include "backend/cuda/atoms.cuh"

namespace kingpost::detail {

template <class Atom, int Messages>
__global__ __launch_bounds__(kernel_block_threads, 1) void exchange_kernel(
    const __grid_constant__ ExchangeArguments<Messages> arguments) {
  if constexpr (is_compiled<Atom>) {
    const ExchangeHead& head = arguments.head;
    Atom atom = make_atom<Atom>();
    const WarpsTeam team = BlockTeam::split(head.team_threads);
    Exchange(head.workspace, head.links, head.link_count, head.rings, arguments.messages, team,
             atom)
        .run();
  }
}

template <int Messages>
__global__ __launch_bounds__(kernel_block_threads, 1) void packing_exchange_kernel(
    const __grid_constant__ ExchangeArguments<Messages> arguments) {
  run_packing_exchange(arguments);
}

namespace {

__global__ void store_to_all_kernel(Workspace workspace, std::uint32_t offset, std::uint64_t word) {
  store_release(workspace.at<std::uint64_t>(BlockTeam::thread(), offset), word);
}

template <int Messages>
KernelsByAtom exchange_kernels() {
  return {entry(exchange_kernel<RegisterAtom, Messages>),
          entry(exchange_kernel<CpAsyncAtom, Messages>),
          entry(exchange_kernel<BulkAtom, Messages>)};
}

}  // namespace

CommonKernels common_kernels() {
  return {
      exchange_kernels<few_messages>(),
      exchange_kernels<all_messages>(),
      {entry(packing_exchange_kernel<few_messages>), entry(packing_exchange_kernel<all_messages>)},
      {RegisterAtom::warp_scratch_bytes, CpAsyncAtom::warp_scratch_bytes,
       BulkAtom::warp_scratch_bytes},
      entry(store_to_all_kernel)};
}

}  // namespace kingpost::detail
