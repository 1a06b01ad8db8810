// One end of a ring, which carries one stripe of each message from one rank to another.
//
// A ring has four slots in the receiver's memory, and both ends count the slots that have passed.
// In a step the sender fills one or two, and posts the message's envelope with that count as its
// flag. The receiver compares the envelope, empties the slots, and returns the count as a credit.
//
// A short stripe travels as packets, and needs no fence. Plain data could be taken for packets, so
// the first packets in a slot that held some come after a fence, with zeros behind them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/work_list.hpp"
#include "kingpost/protocol/wait.hpp"
#include "kingpost/protocol/word_tile.hpp"

namespace kingpost::detail {

struct Message {
  std::byte* data = nullptr;
  /// What both ends must agree on: the size in bytes, above the DataType in the low byte.
  std::uint64_t envelope = 0;

  [[nodiscard]] KINGPOST_INLINE std::size_t bytes() const { return envelope >> 8; }
  [[nodiscard]] KINGPOST_INLINE DataType type() const {
    return static_cast<DataType>(envelope & 0xff);
  }
};

/// The messages [first, end), which go to or come from one peer, in order.
struct Link {
  std::uint16_t first = 0;
  std::uint16_t end = 0;
  std::uint8_t peer = 0;
  bool receiving = false;
  /// The most rings that any of its messages reaches.
  std::uint8_t rings = 0;
  /// Whether an atom that packs does so here.
  bool may_pack = false;
};

/// What each ring carries of a message, but for the last one that it reaches.
KINGPOST_INLINE std::size_t stripe_width(const Workspace& workspace, std::size_t message_bytes) {
  return larger<std::size_t>(Stripe{0, workspace.ring_fraction}.width(message_bytes),
                             workspace.least_stripe_bytes);
}

KINGPOST_INLINE Extent stripe_of(const Workspace& workspace, const Message& message, int ring) {
  const std::size_t width = stripe_width(workspace, message.bytes());
  const std::size_t offset = smaller(width * ring, message.bytes());
  return {offset, smaller(width, message.bytes() - offset)};
}

/// Every thread of a team holds the same one. The team's first thread polls, and its last posts.
template <class Team>
class RingEnd {
 public:
  /// `resumes`: whether this exchange has saved the ring's place before.
  KINGPOST_INLINE RingEnd(const Workspace& workspace, const Link& link, int ring,
                          const Message* messages, const Team& team, bool resumes)
      : workspace_(workspace),
        link_(link),
        ring_(ring),
        messages_(messages),
        team_(team),
        cursor_{saved().slots, saved().clean_from, resumes ? saved().message : link.first,
                resumes ? saved().offset : 0} {
    seek();
  }

  [[nodiscard]] KINGPOST_INLINE bool is_done() const { return cursor_.message == link_.end; }

  /// Takes the next step if the peer allows it. `healthy` counts on the first thread, which clears
  /// it on a wrong envelope.
  template <class Atom>
  KINGPOST_INLINE bool try_step(Atom& atom, bool& healthy) {
    const Step step = next_step();
    if (!(link_.receiving ? try_receive(atom, step, healthy) : try_send(atom, step, healthy))) {
      return false;
    }
    cursor_.slots += step.slots;
    if (!step.has_packets) cursor_.clean_from = cursor_.slots + ring_slots;
    cursor_.offset += std::size_t{step.slots} * workspace_.ring_slot_bytes;
    if (cursor_.offset >= stripe_.bytes) seek();
    return true;
  }

  /// A barrier must lie between this and the team's next RingEnd for the ring.
  KINGPOST_INLINE void save() const {
    if (polls()) saved() = cursor_;
  }

 private:
  using Tile = WordTile<4, false>;

  struct Step {
    std::byte* data;
    std::uint32_t bytes;
    std::uint32_t first_slot;
    std::uint32_t slots;
    bool has_packets;
    /// Whether the envelope comes after the payload, and not beside it.
    bool is_fenced;
  };

  [[nodiscard]] KINGPOST_INLINE bool polls() const { return team_.thread() == 0; }
  [[nodiscard]] KINGPOST_INLINE bool posts() const { return team_.thread() == team_.threads() - 1; }

  [[nodiscard]] KINGPOST_INLINE Cursor& saved() const {
    return workspace_.local->cursors[link_.receiving ? 1 : 0][link_.peer][ring_];
  }

  /// Passes the messages of which the ring has nothing left. An empty one has a step in ring 0.
  KINGPOST_INLINE void seek() {
    KINGPOST_NO_UNROLL
    for (; !is_done(); ++cursor_.message, cursor_.offset = 0) {
      stripe_ = stripe_of(workspace_, messages_[cursor_.message], ring_);
      if (cursor_.offset < stripe_.bytes || (ring_ == 0 && cursor_.offset == 0)) return;
    }
  }

  [[nodiscard]] KINGPOST_INLINE Step next_step() const {
    const std::size_t left_bytes = stripe_.bytes - cursor_.offset;
    const std::uint32_t first_slot = cursor_.slots % ring_slots;
    // Two slots share a fence, while the receiver empties the other two.
    const std::uint32_t slots =
        first_slot % 2 == 0 && left_bytes > workspace_.ring_slot_bytes ? 2 : 1;
    const bool has_packets = stripe_.bytes <= workspace_.stripe_packet_limit_bytes;
    // Flags repeat, so all slots are also cleaned twice in a cycle.
    const bool is_clean = cursor_.slots >= cursor_.clean_from &&
                          (cursor_.slots & workspace_.flag_mask / 2) >= ring_slots;
    return {messages_[cursor_.message].data + stripe_.offset + cursor_.offset,
            static_cast<std::uint32_t>(
                smaller(left_bytes, std::size_t{slots} * workspace_.ring_slot_bytes)),
            first_slot,
            slots,
            has_packets,
            !has_packets || !is_clean};
  }

  /// In `owner`'s memory, written by `writer`: an envelope for each slot, then a credit.
  [[nodiscard]] KINGPOST_INLINE Packet* envelopes(int owner, int writer) const {
    return workspace_.at<Packet>(
        owner, workspace_.ring_flags_offset + (writer * workspace_.rings + ring_) * grain_bytes);
  }
  [[nodiscard]] KINGPOST_INLINE std::uint64_t* credit(int owner, int writer) const {
    return &envelopes(owner, writer)[ring_slots].low;
  }

  [[nodiscard]] KINGPOST_INLINE std::byte* slot(int receiver, int sender, const Step& step) const {
    return workspace_.at<std::byte>(
        receiver, workspace_.ring_data_offset +
                      ((sender * workspace_.rings + ring_) * ring_slots + step.first_slot) *
                          (workspace_.ring_slot_bytes + workspace_.ring_padding_bytes));
  }

  template <class Atom>
  KINGPOST_INLINE void move(Atom& atom, const Transfer& transfer) const {
    const Message& message = messages_[cursor_.message];
    if constexpr (requires { atom.run(team_, transfer, message.type(), message.bytes()); }) {
      atom.run(team_, transfer, link_.may_pack ? message.type() : DataType::bits8, message.bytes());
    } else {
      atom.run(team_, transfer);
    }
  }

  [[nodiscard]] KINGPOST_INLINE Mailbox flag(std::uint32_t ahead = 0) const {
    return {workspace_, cursor_.slots + ahead};
  }

  template <class Atom>
  KINGPOST_INLINE bool try_send(Atom& atom, const Step& step, bool healthy) const {
    const int rank = workspace_.rank;
    // Acquires the receiver's reads of the slots.
    if (!team_.all(!polls() || (load_acquire(credit(rank, link_.peer)) + ring_slots >=
                                    cursor_.slots + step.slots &&
                                healthy))) {
      return false;
    }
    std::byte* const cell = slot(link_.peer, rank, step);
    if (step.has_packets) {
      write_packets(step, reinterpret_cast<Packet*>(cell));
    } else {
      const std::size_t later_bytes = stripe_.bytes - cursor_.offset - step.bytes;
      if (polls()) prefetch(step.data + step.bytes, smaller<std::size_t>(later_bytes, step.bytes));
      move(atom, {step.data, cell, step.bytes});
    }
    // The barrier puts every thread's stores before the fence.
    if (step.is_fenced) team_.sync();
    if (posts()) {
      if (step.is_fenced) fence();
      // Nobody reads a second slot's envelope, but an old one must not outlast its flag's cycle.
      KINGPOST_NO_UNROLL
      for (std::uint32_t ahead = 0; ahead < step.slots; ++ahead) {
        store_pair(envelopes(link_.peer, rank) + step.first_slot + ahead,
                   flag(ahead).pack(messages_[cursor_.message].envelope));
      }
    }
    return true;
  }

  template <class Atom>
  KINGPOST_INLINE bool try_receive(Atom& atom, const Step& step, bool& healthy) const {
    const int rank = workspace_.rank;
    const std::byte* const cell = slot(rank, link_.peer, step);
    const Packet* const posted = envelopes(rank, link_.peer) + step.first_slot;
    Packet envelope = {};
    if (polls()) envelope = load_pair(posted);
    const auto is_announced = [&] {
      const bool has_come = flag().is_fresh(envelope);
      healthy = healthy && (!has_come || matches(Mailbox::unpack(envelope)));
      return has_come && healthy;
    };
    // A CPU may have to leave a failed call's output alone. A GPU polls for both at once.
    if (warp_width == 1 && !is_announced()) return false;
    // The acquire puts the sender's stores before the team's loads.
    bool ready = step.is_fenced ? !polls() || flag().is_fresh(load_acquire(&posted->low))
                                : read_packets(step, reinterpret_cast<const Packet*>(cell));
    if (polls()) ready = is_announced() && ready;
    if (!team_.all(ready)) return false;
    if (step.is_fenced) {
      if (step.has_packets) {
        read_packets(step, reinterpret_cast<const Packet*>(cell));
      } else {
        move(atom, {cell, step.data, step.bytes});
      }
      // Puts every thread's loads before the credit.
      team_.sync();
    }
    if (posts()) store_after_loads(credit(link_.peer, rank), cursor_.slots + step.slots);
    return true;
  }

  [[nodiscard]] KINGPOST_INLINE bool matches(std::uint64_t envelope) const {
    const std::uint64_t expected = messages_[cursor_.message].envelope;
    if (envelope == expected) return true;
    report(workspace_, {FaultKind::message_mismatch, link_.peer, 0,
                        static_cast<std::int64_t>(envelope), static_cast<std::int64_t>(expected)});
    return false;
  }

  template <class Visit>
  KINGPOST_INLINE void for_each_tile(const Step& step, Visit visit) const {
    const auto thread = static_cast<std::uint32_t>(team_.thread());
    KINGPOST_NO_UNROLL
    for (Tile tile = {thread / warp_width * Tile::bytes + thread % warp_width * 8, step.bytes};
         tile.has(0); tile.first += team_.threads() / warp_width * Tile::bytes) {
      visit(tile);
    }
  }

  KINGPOST_INLINE void write_packets(const Step& step, Packet* packets) const {
    for_each_tile(step, [&](const Tile& tile) {
      std::uint64_t words[Tile::rows];
      tile.load_all(step.data, words);
      KINGPOST_UNROLL
      for (int row = 0; row < Tile::rows; ++row) {
        store_pair_if(tile.has(row), packets + tile.offset(row) / 8, flag().pack(words[row]));
      }
    });
    KINGPOST_NO_UNROLL
    for (std::uint32_t index = (step.bytes + 7) / 8 + team_.thread();
         step.is_fenced && index < workspace_.stripe_packet_limit_bytes / 8;
         index += team_.threads()) {
      store_pair(packets + index, {});
    }
  }

  /// Delivers what has come, and returns whether that is all of this thread's.
  KINGPOST_INLINE bool read_packets(const Step& step, const Packet* packets) const {
    bool all_fresh = true;
    for_each_tile(step, [&](const Tile& tile) {
      Packet found[Tile::rows];
      KINGPOST_UNROLL
      for (int row = 0; row < Tile::rows; ++row) {
        found[row] = load_pair(packets + tile.offset(row) / 8);
      }
      KINGPOST_UNROLL
      for (const Packet& packet : found) all_fresh &= flag().is_fresh(packet);
      KINGPOST_UNROLL
      for (int row = 0; row < Tile::rows; ++row) {
        if (all_fresh && tile.has(row)) tile.store(step.data, row, Mailbox::unpack(found[row]));
      }
    });
    return all_fresh;
  }

  const Workspace& workspace_;
  const Link& link_;
  int ring_;
  const Message* messages_;
  Team team_;
  Cursor cursor_;
  /// Of the cursor's message.
  Extent stripe_;
};

}  // namespace kingpost::detail
