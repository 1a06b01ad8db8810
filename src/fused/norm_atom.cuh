// The GPU's atom for the fused norm's staged steps.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fused/row_part.cuh"
#include "fused/row_steps.hpp"
#include "kingpost/atom/registers.cuh"

namespace kingpost::detail {

/// The aligned one is either `Relayed`, or has two ranks. The other follows the plan.
template <class Format, int Held, bool Relayed, bool Aligned>
class NormAtom {
 public:
  KINGPOST_INLINE NormAtom(const Workspace& workspace, const Call& call, const NormCall& norm,
                           SharedSums::Storage& storage)
      : workspace_(workspace), call_(call), norm_(norm), storage_(storage) {}

  template <class Reducer>
  KINGPOST_INLINE void run(const BlockTeam& block, const Reducer& reducer,
                           const RowWork& work) const {
    RegisterAtom(nullptr).run(block, reducer, work.moves);

    std::uint32_t warp = threadIdx.x / warp_width;
    // Otherwise all that follows from it is hoisted out of the steps' loop, and spills.
    compute_now(warp);
    const RowShape& shape = norm_.shape;
    const std::uint32_t slot = warp / shape.warps;
    if (slot >= smaller(shape.slots, work.rows)) return;
    Part part(call_, norm_, warp % shape.warps);
    part.load_constants();
    SharedSums sums(storage_, slot, shape.warps);
    KINGPOST_NO_UNROLL
    for (std::uint32_t row = slot; row < work.rows; row += shape.slots) {
      const std::uint32_t in_buffer = work.first_row + row;
      Pieces residual;
      Pieces summed;
      part.load_residual(in_buffer, residual);
      fetch(part, work, row, summed);
      if (in_buffer + shape.slots < norm_.rows)
        part.prefetch(norm_.residual, in_buffer + shape.slots);
      part.normalize(in_buffer, residual, summed, true, sums);
    }
  }

 private:
  using Part = RowPart<Format, 2, Held, Aligned>;
  using Pieces = typename Part::Pieces;

  /// The sums of a row of the chunk.
  KINGPOST_INLINE void fetch(const Part& part, const RowWork& work, std::uint32_t row,
                             Pieces& sums) const {
    const std::uint32_t row_offset = row * norm_.row_bytes;
    if (Aligned ? Relayed : call_.plan.relayed) {
      KINGPOST_UNROLL
      for (int piece = 0; piece < Held; ++piece) {
        const std::uint32_t offset = row_offset + part.offset(piece);
        const std::uint32_t owner = norm_.share.divide(offset);
        part.load(workspace_.at<std::byte>(static_cast<int>(owner),
                                           work.cell_offset + offset - owner * norm_.share.bytes()),
                  piece, sums[piece]);
      }
      return;
    }
    const auto summer = Part::summer();
    const std::byte* const own = part.row_of(call_.input, work.first_row + row);
    const auto row_of = [&](int peer) {
      return workspace_.at<const std::byte>(peer, work.cell_offset + row_offset);
    };
    if constexpr (Aligned) {
      Pieces theirs;
      part.load_row(own, sums);
      part.load_row(row_of(1 - workspace_.rank), theirs);
      // Keeps the assembler from starting to add before all loads are out.
      __syncwarp();
      KINGPOST_UNROLL
      for (int piece = 0; piece < Held; ++piece) {
        KINGPOST_UNROLL
        for (int word = 0; word < 2; ++word)
          sums[piece][word] = summer.add_two(sums[piece][word], theirs[piece][word]);
      }
    } else {
      KINGPOST_UNROLL
      for (int piece = 0; piece < Held; ++piece) {
        typename Part::Summer::Total low = {};
        typename Part::Summer::Total high = {};
        KINGPOST_NO_UNROLL
        for (int peer = 0; peer < workspace_.size; ++peer) {
          part.load((peer == workspace_.rank ? own : row_of(peer)) + part.offset(piece), piece,
                    sums[piece]);
          fold(summer, peer == 0, low, sums[piece][0]);
          fold(summer, peer == 0, high, sums[piece][1]);
        }
        sums[piece][0] = summer.finish(low);
        sums[piece][1] = summer.finish(high);
      }
    }
  }

  const Workspace& workspace_;
  const Call& call_;
  const NormCall& norm_;
  SharedSums::Storage& storage_;
};

}  // namespace kingpost::detail
