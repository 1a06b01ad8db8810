// Where things lie in the memory that ranks share.
//
// Each rank owns one region, which its peers map. It holds two halves, used by collectives of even
// and of odd epoch, and then the rings of send and receive:
//
//   half:  alarms | headers[source] | progress[team][source] | packets[source] | staging
//
// No rank ends collective e before it has every peer's header for e, and a peer sends that only
// after it has ended e-1. So when a rank begins e+1, nobody still uses the half of e-1, on any
// rank, and it can be written without asking.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/protocol/board.hpp"

namespace kingpost::detail {

inline constexpr int block_limit = 128;
inline constexpr int team_limit = 4;
/// The most that a GPU's block has.
inline constexpr int kernel_block_threads = 512;
/// Flags with different writers lie in different cache lines.
inline constexpr std::uint32_t line_bytes = 64;
/// Buffers are cut at multiples of this, which keeps pieces aligned and elements whole.
inline constexpr std::uint32_t grain_bytes = 128;
inline constexpr int ring_limit = 32;
inline constexpr int ring_slots = 4;

/// One end of a ring.
struct alignas(16) Cursor {
  /// The slots that have passed it.
  std::uint64_t slots;
  /// From this count on, slots hold no plain data that could be taken for packets.
  std::uint64_t clean_from;
  // Its place in the running exchange.
  std::uint64_t message;
  std::uint64_t offset;
};

/// What only this rank's own calls touch. It lies in the memory of the device that runs them, so a
/// replayed graph finds it up to date.
struct LocalState {
  /// The next epoch, once for each block. See Session.
  std::uint64_t tickets[block_limit];
  /// The ModeBits of the last collective.
  std::uint64_t modes;
  /// Bit 0: a thread is writing this rank's fault. Bit 1: it has done so.
  std::uint64_t reporting;
  std::uint64_t last_stall_ns;
  std::uint64_t stalls;
  std::uint64_t stalled_ns;
  /// Nonzero once a thread has found on the board that a call failed or a rank left.
  std::uint64_t has_trouble;
  /// See `Workspace::own_alarms`.
  alignas(WordPair) std::uint64_t alarms[2];
  /// By an exchange's first sender: counts the teams that have ended it.
  std::uint64_t teams_ended[max_ranks];
  /// [receiving][peer][ring]
  Cursor cursors[2][max_ranks][ring_limit];
};

struct Workspace {
  /// Rank r's region starts at `base + r * stride_bytes`.
  std::byte* base = nullptr;
  LocalState* local = nullptr;
  /// Those of `local`, or a channel's own.
  std::uint64_t* tickets = nullptr;
  /// The two alarms that a call reads as it starts. They are those of this rank's region, unless
  /// that is host memory: a GPU's loads of one line there go one after another.
  std::uint64_t* own_alarms = nullptr;
  std::uint32_t stride_bytes = 0;
  std::uint32_t half_bytes = 0;
  int rank = 0;
  int size = 0;
  /// 2^31 over `size`, rounded up.
  std::uint32_t size_reciprocal = 0;
  int max_blocks = 0;
  /// The bits of an epoch that go into a flag.
  std::uint32_t flag_mask = 0;
  // Offsets in a half.
  std::uint32_t packets_offset = 0;
  std::uint32_t packet_slot_bytes = 0;
  std::uint32_t progress_offset = 0;
  std::uint32_t staging_offset = 0;
  // Send and receive: each ordered pair has `rings` rings of `ring_slots` slots.
  std::uint32_t ring_flags_offset = 0;
  std::uint32_t ring_data_offset = 0;
  std::uint32_t ring_slot_bytes = 0;
  /// A message is spread over more rings only if each gets this much.
  std::uint32_t least_stripe_bytes = 0;
  /// A ring's stripe travels as packets up to this size.
  std::uint32_t stripe_packet_limit_bytes = 0;
  int rings = 0;
  /// 2^20 over `rings`, rounded up.
  std::uint32_t ring_fraction = 0;

  /// The channel whose in-kernel collectives use this workspace, or -1 for the host's calls.
  int channel = -1;
  /// What follows each slot of a ring, so that there is room to pack it.
  std::uint32_t ring_padding_bytes = 0;
  Board* board = nullptr;
  std::uint64_t timeout_ns = 0;
  /// On the CPU, called during long waits.
  void (*on_stall)(void*) = nullptr;
  void* on_stall_argument = nullptr;

  static constexpr std::uint32_t headers_offset = grain_bytes;

  template <class T>
  [[nodiscard]] KINGPOST_INLINE T* at(int owner, std::uint32_t offset) const {
    return reinterpret_cast<T*>(base + offset +
                                std::size_t{stride_bytes} * static_cast<std::uint32_t>(owner));
  }

  [[nodiscard]] KINGPOST_INLINE std::uint32_t half_offset(std::uint64_t epoch) const {
    return epoch % 2 == 0 ? 0 : half_bytes;
  }

  /// Set before a rank that has failed spoils its buffers. All writers store the same value.
  [[nodiscard]] KINGPOST_INLINE std::uint64_t* alarm(int owner, std::uint64_t epoch) const {
    return at<std::uint64_t>(owner, 0) + epoch % 2;
  }

  [[nodiscard]] KINGPOST_INLINE FailureControl& failure_control() const {
    return board->controls[rank];
  }

  /// The payload offset at which a relay's second hop starts: the upper half of a packet slot.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t relay_offset() const { return packet_slot_bytes / 4; }

  /// The packet for payload byte `offset` from `source`, as an offset in a half.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t packet_offset(int source,
                                                            std::uint32_t offset) const {
    return packets_offset + source * packet_slot_bytes + 2 * offset;
  }

  KINGPOST_INLINE static std::uint32_t header_offset(int source) {
    return headers_offset + source * line_bytes;
  }

  /// The rank `distance` places after this one, for a distance up to `size`.
  [[nodiscard]] KINGPOST_INLINE int peer_after(int distance) const {
    return wrap(rank + distance, size);
  }
};

}  // namespace kingpost::detail
