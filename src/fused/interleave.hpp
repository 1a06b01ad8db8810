// Collectives whose parts are interleaved: a buffer is [outer, ranks, run], and part p is [:, p,
// :].
//
// The protocol runs as if the parts lay back to back. These two turn the addresses that it asks for
// into the real ones, so each byte goes straight to its place.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/strided.hpp"
#include "kingpost/atom/work_list.hpp"
#include "kingpost/protocol/flow.hpp"

namespace kingpost::detail {

/// An input that is whole is one run.
struct Interleave {
  std::size_t input_run_bytes = 0;
  std::size_t output_run_bytes = 0;
};

/// For the packet mode. Runs are whole words.
class InterleavedBuffers {
 public:
  KINGPOST_INLINE InterleavedBuffers(Interleave interleave, int ranks)
      : input_run_(static_cast<std::uint32_t>(interleave.input_run_bytes)),
        output_run_(static_cast<std::uint32_t>(interleave.output_run_bytes)),
        ranks_(ranks) {}

  template <class Tile>
  [[nodiscard]] KINGPOST_INLINE std::uint64_t load(const Call& call, Extent part, const Tile& tile,
                                                   int row) const {
    return tile.load(call.input + origin(call, part, tile.offset(row), input_run_), row);
  }

  template <class Tile>
  KINGPOST_INLINE void store(const Call& call, Extent part, const Tile& tile, int row,
                             std::uint64_t word) const {
    tile.store(call.output + origin(call, part, tile.offset(row), output_run_), row, word);
  }

 private:
  /// Where the part would start if all of it lay as the run with its byte `offset` does.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t origin(const Call& call, Extent part,
                                                     std::uint32_t offset,
                                                     std::uint32_t run) const {
    const std::uint32_t peer =
        static_cast<std::uint32_t>(part.offset) / static_cast<std::uint32_t>(call.bytes);
    return (peer + offset / run * (ranks_ - 1)) * run;
  }

  std::uint32_t input_run_;
  std::uint32_t output_run_;
  std::uint32_t ranks_;
};

/// For the staged mode, and the direct mode when it pulls. Each warp moves whole tiles by itself.
class InterleavedAtom {
 public:
  KINGPOST_INLINE InterleavedAtom(const Workspace& workspace, const Call& call,
                                  const Interleave& interleave)
      : workspace_(workspace), call_(call), interleave_(interleave) {}

  template <class Team, class Reducer>
  KINGPOST_INLINE void run(const Team& team, const Reducer& /*reducer*/,
                           const WorkList& list) const {
    if (list.longest_bytes == 0) return;
    std::size_t offset = 0;
    KINGPOST_NO_UNROLL
    for (int index = team.thread() / warp_width;; index += team.threads() / warp_width) {
      KINGPOST_NO_UNROLL
      for (; index >= list.transfer_count; index -= list.transfer_count) offset += tile_bytes;
      if (offset >= list.longest_bytes) return;
      const Transfer transfer = list.transfers[list.first_transfer + index];
      if (offset < transfer.bytes) {
        copy(team.thread() % warp_width, transfer.source + offset, transfer.destination + offset,
             smaller(transfer.bytes - offset, std::size_t{tile_bytes}));
      }
    }
  }

 private:
  static constexpr int batch = 8;
  static constexpr std::uint32_t tile_bytes =
      warp_width == 1 ? 1 << 20 : batch * warp_width * sizeof(WordPair);

  /// The runs from byte `position` of a buffer whose parts lay back to back.
  template <class Byte>
  [[nodiscard]] KINGPOST_INLINE Runs<Byte> runs_from(Byte* buffer, std::size_t position,
                                                     std::size_t run_bytes) const {
    const std::size_t part = position / call_.bytes;
    return {buffer + part * run_bytes, run_bytes, workspace_.size * run_bytes,
            position - part * call_.bytes};
  }

  KINGPOST_INLINE void copy(int lane, const std::byte* source, std::byte* destination,
                            std::size_t bytes) const {
    const std::size_t in_input = address_of(source) - address_of(call_.input);
    const std::size_t in_output = address_of(destination) - address_of(call_.output);
    Runs<const std::byte> from = {source};
    Runs<std::byte> to = {destination};
    if (in_output < call_.output_capacity_bytes)
      to = runs_from(call_.output, in_output, interleave_.output_run_bytes);
    const bool is_cell = address_of(source) - address_of(workspace_.base) <
                         std::size_t{workspace_.stride_bytes} * workspace_.size;
    if (call_.input_layout == Layout::parts && !is_cell) {
      // What is pulled from a peer is this rank's part there, and as far into it as in the output.
      const std::size_t position = in_input < call_.input_capacity_bytes
                                       ? in_input
                                       : workspace_.rank * call_.bytes + to.start;
      from = runs_from(source - position, position, interleave_.input_run_bytes);
    }
    copy_runs<batch>(lane, warp_width, from, to, bytes);
  }

  const Workspace& workspace_;
  const Call& call_;
  const Interleave& interleave_;
};

}  // namespace kingpost::detail
