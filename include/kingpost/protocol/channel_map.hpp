// Where things lie in the memory of a set of channels.
//
// Each rank has a region that its peers map, and local memory:
//
//   region:  signal lines[channel][source] | a workspace's two halves[channel]
//   local:   workspaces[channel] | tickets[channel] | counters[channel][peer]
//
// So each channel runs the whole protocol by itself, as a communicator with a grid of one block.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/protocol/workspace.hpp"

namespace kingpost::detail {

/// Barriers count apart from the user's signals, so that the two can be mixed.
enum SignalKind : std::uint8_t { user_signal, barrier_signal, signal_kinds };

/// What this rank has sent to one peer, and taken from it. One team may do each.
struct SignalCounters {
  std::uint64_t sent[signal_kinds];
  std::uint64_t taken[signal_kinds];
};

/// From which a team plans a collective. All ranks hold the same.
struct ChannelTuning {
  /// Whole-to-whole packets take one hop up to this size.
  std::uint32_t one_hop_bytes = 0;
  /// The most that travels as packets: in one hop, and for each owner of a relay.
  std::uint32_t packet_bytes = 0;
  std::uint32_t relayed_share_bytes = 0;
  /// The room for one set of cells. It is 0 if the channels have no workspace.
  std::uint32_t set_bytes = 0;
  Direction staged_direction = Direction::pull;
};

struct ChannelMap {
  int rank = 0;
  int size = 0;
  int channels = 0;
  std::byte* base = nullptr;
  std::size_t stride_bytes = 0;
  const Workspace* workspaces = nullptr;
  SignalCounters* counters = nullptr;
  /// The communicator's own, in each half.
  std::uint64_t* even_alarm = nullptr;
  std::uint64_t* odd_alarm = nullptr;
  ChannelTuning tuning;

  /// The signals that `source` has sent to `owner`, in whose memory it lies.
  [[nodiscard]] KINGPOST_INLINE std::uint64_t* signals(int owner, int source, int channel,
                                                       SignalKind kind) const {
    std::byte* const line =
        base + owner * stride_bytes + std::size_t{line_bytes} * (channel * size + source);
    return reinterpret_cast<std::uint64_t*>(line) + kind;
  }

  [[nodiscard]] KINGPOST_INLINE SignalCounters& counters_of(int peer, int channel) const {
    return counters[channel * size + peer];
  }
};

}  // namespace kingpost::detail
