// The steps that fetch and multiply the experts that expert_plan.hpp has placed.
//
// The work is a series of stages: each round's first matrices, and then its second. A step fetches
// one stage while it multiplies the one before. They use different parts of a slot, so the link
// stays busy, and only the ends of kernels order anything. Steps 0 and 1 also multiply round 0.
//
// A step admits the next as it starts its last chunks, so that the next one's reads queue behind
// them. Before a step waits for the one before it, it reads only the plan and weights that no
// step writes.
#pragma once

#include <cmath>

#include "offload/expert_call.hpp"
#include "offload/strip_product.hpp"

namespace kingpost::detail::offload {

struct ExpertStageCall : ExpertCall {
  /// The one that the first `fetching_blocks` fetch.
  int stage;
  int fetching_blocks;
};

template <class Format, int Tiles>
struct ExpertStage : ExpertStageCall {
  using Product = StripProduct<Format, Tiles>;
  using Scratch = typename Product::Scratch;
  static constexpr int resident_blocks = Tiles == 1 ? 3 : 2;

  template <class Team>
  KINGPOST_INLINE void run(const Team& team, Scratch& scratch) const {
    // The later steps start once step 0 has seen the plan end, and must not read stale lines of it.
    stage == 0 ? await_previous_kernel() : fence_locally();
    // The blocks that multiply also move what was read ahead, so that the link need not wait.
    const bool uses_link = team.index() < fetching_blocks;
    if (uses_link || (fetching_blocks != 0 && ahead.guess != nullptr)) {
      const int block = team.index() - (uses_link ? 0 : fetching_blocks);
      const int blocks = uses_link ? fetching_blocks : team.count() - fetching_blocks;
      on_warps(team, step_warps, [&](int warp) {
        fetch(block * step_warps + warp, blocks * step_warps, !uses_link);
      });
    }
    if (!uses_link) multiply(team, scratch);
    // So this step's end stands for that of all before it.
    if (team.index() == 0) await_previous_kernel();
  }

 private:
  /// Brings the chunks that were read ahead to their slots, or the others.
  KINGPOST_INLINE void fetch(std::uint32_t warp, std::uint32_t warps, bool early) const {
    const int which = stage % 2;
    const Round* const round = rounds + 1 + stage / 2;
    const std::uint32_t chunks = layer.chunks(which);
    const std::uint32_t jobs = chunks * (round[1].first_fetch - round[0].first_fetch);
    KINGPOST_NO_UNROLL
    for (std::uint32_t job = warp; job < jobs; job += warps) {
      const Fetch wanted = fetches[round[0].first_fetch + job / chunks];
      const ExpertMatrix& matrix = layer.records()[wanted.expert].matrices[which];
      const std::uint32_t start = job % chunks * chunk_bytes;
      const Arrived arrived = arrived_of(wanted.expert, which);
      if (start >= matrix.bytes || (start < arrived.bytes) != early) continue;
      if (early && start == 0 && lane() == 0) {
        fetch_add(&layer.header->early_bytes, smaller<std::size_t>(arrived.bytes, matrix.bytes));
      }
      copy_chunk(wanted.slot + which * layer.matrix_bytes[0] + start,
                 (early ? arrived.start : matrix.host) + start, matrix.bytes - start, [&] {
                   // Until the step before has ended, it may read an earlier round's matrix there.
                   if (stage >= 2) await_previous_kernel();
                   if (job + warps >= jobs) admit_next_kernel();
                 });
    }
  }

  /// So much from a matrix's start was read ahead. It may go past the matrix's end.
  struct Arrived {
    const std::byte* start;
    std::size_t bytes;
  };

  [[nodiscard]] KINGPOST_INLINE Arrived arrived_of(int expert, int which) const {
    if (ahead.guess == nullptr || ahead.guess->place[expert] == 0) return {};
    const std::size_t before = ahead.guess->place[expert] - 1;
    const std::size_t first = (before + which) * layer.chunks(0) + before * layer.chunks(1);
    if (first >= ahead.guess->claimed) return {};
    return {ahead.chunk(first), (ahead.guess->claimed - first) * chunk_bytes};
  }

  template <class Team>
  KINGPOST_INLINE void multiply(const Team& team, Scratch& scratch) const {
    std::size_t job = team.index() - fetching_blocks;
    // What the last step fetched, and then what was in the cache.
    KINGPOST_NO_UNROLL
    for (int list = stage == 0 ? 1 : 0; list < (stage < 2 ? 2 : 1); ++list) {
      const int round = list == 0 ? (stage + 1) / 2 : 0;
      if (round > fetching_rounds) continue;
      const bool is_down = (stage + list) % 2 == 0;
      const int first = rounds[round].first_tile;
      const std::size_t groups =
          (layer.layouts[is_down ? 1 : 0].strips() - 1) / Product::strips + 1;
      const std::size_t jobs = groups * (rounds[round + 1].first_tile - first);
      KINGPOST_NO_UNROLL
      for (; job < jobs; job += team.count() - fetching_blocks) {
        multiply_strips(team, scratch, tiles[first + job / groups], is_down,
                        static_cast<int>(job % groups) * Product::strips);
      }
      job -= jobs;
    }
  }

  template <class Team>
  KINGPOST_INLINE void multiply_strips(const Team& team, Scratch& scratch, Tile tile, bool is_down,
                                       int first_strip) const {
    const Operands operands = operands_of(tile, is_down);
    const int rows = operands.layout.rows;
    const auto row_of_token = [&](int token) {
      const int row = tile.first_row + token;
      return is_down ? row : pick_of_row[row] / buffers.picks;
    };
    const auto store = [&](int token, int row, float sum, float next) {
      const std::size_t sorted = tile.first_row + token;
      if (is_down) {
        const std::size_t pick = pick_of_row[sorted];
        store_sums<Format>(results + pick * rows, rows, row, sum, next);
      } else {
        activations[(sorted * rows + row) / 2] =
            static_cast<std::uint16_t>(round_pair<Format>(activate(sum, next), 0));
      }
    };
    await_previous_kernel();
    admit_next_kernel();
    Product(operands, tile.rows).run(team, scratch, first_strip, row_of_token, store);
  }

  [[nodiscard]] KINGPOST_INLINE Operands operands_of(const Tile& tile, bool is_down) const {
    const Layout& layout = layer.layouts[is_down ? 1 : 0];
    const ExpertMatrix& matrix = layer.records()[tile.expert].matrices[is_down ? 1 : 0];
    const std::byte* const start = tile.slot + (is_down ? layer.matrix_bytes[0] : 0);
    const auto at = [&](std::uint32_t offset) { return offset == 0 ? nullptr : start + offset; };
    return {layout,
            {start, at(matrix.spills_offset), matrix.block_bytes, 0, layout.strips()},
            is_down ? activations : buffers.x,
            reinterpret_cast<const std::int32_t*>(at(matrix.order_offset)),
            reinterpret_cast<const std::uint16_t*>(at(matrix.bias_offset))};
  }

  /// Each is the gate times a sigmoid, times `up`. A NaN passes the clamps.
  [[nodiscard]] KINGPOST_INLINE float activate(float gate, float up) const {
    float argument = gate;
    if (layer.gating == Gating::gelu_tanh) {
      argument = 1.5957691216F * (gate + 0.044715F * gate * gate * gate);
    } else if (layer.gating == Gating::clamped_swiglu) {
      gate = smaller(gate, layer.limit);
      up = larger(smaller(up, layer.limit), -layer.limit) + 1;
      argument = layer.alpha * gate;
    }
    return gate / (1 + expf(-argument)) * up;
  }
};

}  // namespace kingpost::detail::offload
