#include "engine/multihost/gpu_kernels.hpp"

#include <algorithm>

#include "backend/cuda/atoms.cuh"
#include "backend/cuda/kernel_launch.hpp"

namespace kingpost::detail::multihost {
namespace {

constexpr std::uint32_t warp_scratch_bytes = PackingAtom::warp_scratch_bytes;

struct Moves {
  /// As many as fit a launch's parameters.
  static constexpr int limit = 40;

  Move items[limit];
  int count;
};

__global__ __launch_bounds__(kernel_block_threads) void move_kernel(
    const __grid_constant__ Moves moves) {
  const auto thread = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  for (int i = 0; i < moves.count; ++i) {
    perform(thread, static_cast<int>(gridDim.x * blockDim.x), moves.items[i]);
  }
}

template <class AnyStage>
__global__ __launch_bounds__(kernel_block_threads) void stage_kernel(
    const __grid_constant__ ProxyHandle proxy, const __grid_constant__ AnyStage stage) {
  __shared__ StageScratch scratch;
  run_stage(BlockTeam(), proxy, stage, scratch);
}

/// It is large, and three kernels have it.
KINGPOST_COLD void serve_as_block(const Service& service) {
  __shared__ ServiceScratch scratch;
  run_service(BlockTeam(), service, scratch, warp_scratch(warp_scratch_bytes));
}

__global__ __launch_bounds__(kernel_block_threads,
                             1) void service_kernel(const __grid_constant__ Service service) {
  serve_as_block(service);
}

template <int Messages>
__global__ __launch_bounds__(kernel_block_threads, 1) void mixed_exchange_kernel(
    const __grid_constant__ ExchangeArguments<Messages> arguments,
    const __grid_constant__ Service service) {
  if (BlockTeam::index() < arguments.head.blocks) {
    run_packing_exchange(arguments);
  } else {
    await_previous_kernel();
    serve_as_block(service);
  }
}

template <class... Parameters>
void launch(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
            const std::type_identity_t<Parameters>&... arguments) {
  const void* pointers[] = {&arguments...};
  start_kernel(entry(kernel), const_cast<void**>(pointers), grid, stream);
}

}  // namespace

std::array<const void*, 2> mixed_exchange_kernels() {
  return {entry(mixed_exchange_kernel<few_messages>), entry(mixed_exchange_kernel<all_messages>)};
}

int load_step_kernels(const Gpu& gpu) {
  for (const void* const kernel : {entry(move_kernel), entry(stage_kernel<Stage>),
                                   entry(stage_kernel<SealingStage>), entry(service_kernel)}) {
    load_kernel(kernel);
  }
  for (const void* const kernel : mixed_exchange_kernels()) load_kernel(kernel);
  return architecture_of(entry(move_kernel), gpu);
}

void launch_stage(const ProxyHandle& proxy, const Stage& stage, bool overlaps,
                  cudaStream_t stream) {
  launch(stage_kernel<Stage>, {1, kernel_block_threads, 0, overlaps}, stream, proxy, stage);
}

void launch_stage(const ProxyHandle& proxy, const SealingStage& stage, bool overlaps,
                  cudaStream_t stream) {
  launch(stage_kernel<SealingStage>, {1, kernel_block_threads, 0, overlaps}, stream, proxy, stage);
}

void launch_moves(std::span<const Move> moves, int blocks, cudaStream_t stream) {
  while (!moves.empty()) {
    Moves batch = {};
    batch.count = static_cast<int>(std::min<std::size_t>(moves.size(), Moves::limit));
    std::copy_n(moves.begin(), batch.count, batch.items);
    launch(move_kernel, {blocks, kernel_block_threads}, stream, batch);
    moves = moves.subspan(batch.count);
  }
}

void launch_service(const Service& service, int blocks, cudaStream_t stream) {
  launch(service_kernel, {blocks, kernel_block_threads, warp_scratch_bytes}, stream, service);
}

}  // namespace kingpost::detail::multihost
