// The calls that are made of steps, on either device. None allocates or waits for a GPU.
#pragma once

#include <span>

#include "offload/expert_guess.hpp"
#include "offload/site.hpp"

namespace kingpost::detail::offload {

/// From pinned host memory.
void fetch(std::byte* to, const std::byte* from, std::size_t bytes, Site site);

/// Fills the strips' rows of `out`, which is [tokens][layout.rows].
void multiply(const Layout& layout, const Strips& strips, const std::uint16_t* x, int tokens,
              const std::uint16_t* bias, std::uint16_t* out, Site site);

/// `out` gets the rows of whole strips, each with the columns of whole blocks.
void expand(const Layout& layout, const Strips& strips, std::uint16_t* out, Site site);

/// A layer's header and records, in which the first `slots` experts lie in the cache, in order.
std::size_t directory_bytes(std::size_t experts);
void write_directory(std::span<const ExpertMatrix> matrices, int slots, std::byte* out);

std::size_t workspace_bytes(const ExpertLayer& layer, int tokens, int picks);
/// With a guess in `ahead`, the event `arrived` follows its `read_experts_ahead` on a GPU.
void run_experts(const ExpertLayer& layer, const ExpertBuffers& buffers, std::byte* workspace,
                 const Ahead& ahead, CUevent_st* arrived, Site site);

/// These two go to one stream, which may be another than that of the layer's call.
void guess_experts(const GuessCall& call, Site site);
void read_experts_ahead(const ExpertLayer& layer, const Ahead& ahead, Site site);

}  // namespace kingpost::detail::offload
