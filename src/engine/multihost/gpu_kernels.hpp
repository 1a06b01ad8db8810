// The kernels of a call's steps across hosts. Each function only queues one, or a few.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <span>

#include "engine/multihost/stage.hpp"
#include "memory/cuda/driver.hpp"

namespace kingpost::detail::multihost {

/// Loading a kernel can wait for others to end, so it must not be left to the first call.
/// Returns the architecture of their code.
int load_step_kernels(const Gpu& gpu);

/// If it `overlaps`, it may start before the previous kernel has ended.
void launch_stage(const ProxyHandle& proxy, const Stage& stage, bool overlaps, cudaStream_t stream);
void launch_stage(const ProxyHandle& proxy, const SealingStage& stage, bool overlaps,
                  cudaStream_t stream);
void launch_moves(std::span<const Move> moves, int blocks, cudaStream_t stream);
void launch_service(const Service& service, int blocks, cudaStream_t stream);

/// A Companion's, whose argument is a Service.
std::array<const void*, 2> mixed_exchange_kernels();

}  // namespace kingpost::detail::multihost
