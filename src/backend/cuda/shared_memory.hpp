// Memory that the GPUs of all ranks can address.
#pragma once

#include <functional>
#include <optional>

#include "job/host/group.hpp"
#include "memory/cuda/allocation.hpp"

namespace kingpost::detail {

/// Collective. Every rank allocates `bytes`, not cleared, and maps all ranks' allocations. Gives
/// nothing, on all ranks, if some rank cannot map a peer's, and there calls `on_refusal` for each
/// such peer. For the ranks in `lost` it maps a decoy.
std::optional<Region> share_gpu_memory(
    HostGroup& group, const char* step, const Gpu& gpu, std::size_t bytes, RankSet lost = {},
    const std::function<void(int peer, const Error&)>& on_refusal = nullptr);

/// Collective. The same, but only the ranks in `on_gpus` have GPU memory, and the others pinned
/// host memory. Gives nothing, on all ranks, if some driver cannot do that.
std::optional<Region> share_mixed_memory(HostGroup& group, const Gpu& gpu, std::size_t bytes,
                                         RankSet lost, RankSet on_gpus);

/// Collective. The same in zeroed, pinned host memory. Each rank's piece lies near its GPU.
Region share_pinned_memory(HostGroup& group, const Gpu& gpu, std::size_t bytes, RankSet lost);

}  // namespace kingpost::detail
