// The kernels that are written once for both devices, and how the host starts one.
//
// A step is its arguments, with a Scratch, which is a block's shared memory, and a `run` for every
// thread of every block. On the CPU a block is one thread, and the blocks run one after another.
// A step that may start early waits for the previous kernel itself.
#pragma once

#include <variant>

#include "offload/dense_steps.hpp"
#include "offload/expert_guess.hpp"
#include "offload/expert_plan.hpp"
#include "offload/expert_steps.hpp"
#include "offload/expert_sum.hpp"
#include "offload/site.hpp"

namespace kingpost::detail::offload {

/// A call with many tokens takes so many tiles of 8 at once.
inline constexpr int wide_tiles = 8;

using Step = std::variant<DenseProduct<BFloat16>, DenseProduct<Float16>, Expansion<BFloat16>,
                          Expansion<Float16>, ExpertPlan, ExpertStage<BFloat16, 1>,
                          ExpertStage<Float16, 1>, ExpertStage<BFloat16, wide_tiles>,
                          ExpertStage<Float16, wide_tiles>, ExpertSum<BFloat16>, ExpertSum<Float16>,
                          ExpertGuess<BFloat16>, ExpertGuess<Float16>, ExpertReadAhead>;

/// By its index in Step.
const void* step_kernel(std::size_t index);

/// With `overlaps`, it may become resident while the stream's previous kernel runs. That kernel
/// must then be all that it waits for.
void run_on_gpu(const Step& step, int blocks, bool overlaps, Site site);
void copy_on_gpu(std::byte* to, const std::byte* from, std::size_t bytes, Site site);
void wait_on_gpu(CUevent_st* event, Site site);

}  // namespace kingpost::detail::offload
