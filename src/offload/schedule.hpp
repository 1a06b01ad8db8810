// Divides a linear layer and an attention call over a GPU's blocks. It needs no GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "offload/calls.hpp"

namespace kingpost::detail::offload {

struct Tuning {
  /// Four SMs fill a link. More leave less for each to decode.
  int host_blocks = 16;
  /// This covers the link's latency. Four times as much cuts GPU memory's rate by a third.
  std::uint32_t host_bytes_in_flight = 512 << 10;
  /// The GPU may allow less. Long stages read long runs of each strip, which GPU memory serves
  /// best.
  std::uint32_t ring_bytes = 220 << 10;
  std::uint32_t stage_bytes = 54 << 10;
  /// Strips times slices, below which a layer is cut into more slices.
  int least_pieces = 750;
  /// Leaves the bulk copy engine unused, as on GPUs that lack one.
  bool portable = false;
};

/// The tokens that the kernel takes at once.
int tokens_at_once(std::size_t tokens);

/// It depends on the shape alone, so that a sum's order depends on neither the GPU nor the strips'
/// memory, and for up to `tile_tokens` tokens not on their number.
int slices_for(std::size_t rows, std::size_t columns, std::size_t tokens, const Tuning& tuning);

/// Completes the sides of a call that is otherwise filled in.
void schedule(LinearCall& call, int multiprocessors, const Tuning& tuning);
/// Completes the chunks and `host_blocks`.
void schedule(AttentionCall& call, int multiprocessors, const Tuning& tuning);

/// The jobs of one part of the cache.
std::size_t jobs_of(const AttentionCall& call, Chunks chunks);
std::uint32_t warp_ring_bytes(const Cache& cache);

}  // namespace kingpost::detail::offload
