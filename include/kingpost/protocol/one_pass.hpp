// The packet mode for the shortest calls, in which no thread has more than one word to send, to
// combine and to place. It speaks the same packets as packet.hpp.
//
// Such a call is a chain of three memory latencies: read the epoch and the word, store the packet,
// see the peer's. So each thread works out its addresses beforehand, and the links of the chain are
// a few instructions each. The grid's last warp has no data, and sends the headers as its words.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/reducer.hpp"
#include "kingpost/protocol/header.hpp"
#include "kingpost/protocol/session.hpp"
#include "kingpost/protocol/short_route.hpp"

namespace kingpost::detail {

/// `Ranks` is at least the number of ranks. Only a reduction may be relayed.
template <int Ranks, class Reducer, class Team>
class OnePass {
 public:
  KINGPOST_INLINE OnePass(const Workspace& workspace, const Call& call, const ShortRoute& route,
                          const Team& block)
      : workspace_(workspace), call_(call), route_(route), block_(block), crew_(block) {}

  /// Every thread of every block calls it, and learns whether its block succeeded.
  KINGPOST_INLINE bool run() const {
    const bool has_headers = crew_.warp == crew_.warps - 1;
    const Errand errand = prepare(has_headers ? header_errand() : data_errand());
    std::uint64_t word = errand.word;
    const Arrival arrival = arrive(workspace_, block_, [&] {
      if (errand.source != nullptr) word = load_word(errand.source);
    });

    // Almost every call can send before it sets up its session.
    const bool is_usual =
        (arrival.even_alarm | arrival.odd_alarm) == 0 && !erases_flags(workspace_, arrival.epoch());
    post(Mailbox(workspace_, arrival.epoch()), is_usual ? errand.targets : 0, errand.slots, word);
    const Session session(workspace_, block_, arrival);
    const Mailbox& mailbox = session.mailbox();
    bool succeeded = session.is_open();
    if (!is_usual && succeeded) [[unlikely]] {
      post(mailbox, errand.targets, errand.slots, word);
    }

    session.admit_before_headers(call_.plan);
    if (has_headers) {
      succeeded = succeeded && read_header(session, word);
    } else {
      if (Reducer::reduces) succeeded = succeeded && combine(mailbox, word);
      if (!Reducer::reduces || route_.is_relayed()) succeeded = succeeded && place(mailbox);
      succeeded = session.is_alone(no_ticket) && succeeded;
    }
    return session.leave(succeeded, call_);
  }

  /// A one-hop all-reduce with no header, deadline, alarm or check for a second kernel. It is there
  /// for the benchmark to show what those cost, and can hang.
  KINGPOST_INLINE void run_unguarded() const {
    const Errand errand = prepare(data_errand());
    await_previous_kernel();
    const std::uint64_t word = errand.source != nullptr ? load_word(errand.source) : 0;
    const Mailbox mailbox(workspace_,
                          load_relaxed(&workspace_.tickets[block_.index()]) >> ticket_shift);
    post(mailbox, errand.targets, errand.slots, word);
    if (call_.plan.admission == Admission::at_start) admit_next_kernel();
    const bool combined = combine<false>(mailbox, word);
    if (call_.plan.admission == Admission::after_headers && errand.targets != 0) {
      admit_next_kernel();
    }
    if (block_.all(combined)) {
      store_tickets(workspace_, block_, (mailbox.epoch() + 1) << ticket_shift);
    }
  }

 private:
  static constexpr std::uint32_t row_bytes = 8 * warp_width;

  /// One packet's place in the first half of each rank's memory.
  struct Slots {
    std::byte* of_rank[Ranks];
  };

  /// A word, or where to load it, and its place in the memory of each rank whose bit is set.
  struct Errand {
    const std::byte* source = nullptr;
    std::uint64_t word = 0;
    std::uint32_t targets = 0;
    std::uint32_t packet_offset = 0;
    Slots slots = {};
  };

  /// Completes an errand before the wait for the previous kernel, and not after it.
  [[nodiscard]] KINGPOST_INLINE Errand prepare(Errand errand) const {
    errand.slots = slots_at(errand.packet_offset);
    compute_now(errand.source);
    compute_now(errand.targets);
    KINGPOST_UNROLL
    for (std::byte*& slot : errand.slots.of_rank) compute_now(slot);
    return errand;
  }

  [[nodiscard]] KINGPOST_INLINE int lane() const { return static_cast<int>(crew_.lane_offset / 8); }

  /// Two lanes serve each rank: one with the signature, and one with the size.
  [[nodiscard]] KINGPOST_INLINE Errand header_errand() const {
    const int peer = lane() / 2;
    const int packet = lane() % 2;
    return {nullptr, packet == 0 ? call_.signature_word : call_.bytes,
            peer < workspace_.size ? 1U << peer : 0,
            Workspace::header_offset(workspace_.rank) +
                packet * static_cast<std::uint32_t>(sizeof(Packet))};
  }

  [[nodiscard]] KINGPOST_INLINE Errand data_errand() const {
    const bool multicast = route_.is_multicast();
    const PeerItem item = peer_item(workspace_, crew_.warp);
    const Extent extent = multicast ? route_.multicast() : route_.outgoing(item.peer);
    const std::uint32_t offset =
        (multicast ? crew_.warp : item.tile) * row_bytes + crew_.lane_offset;
    if (offset >= extent.bytes) return {};
    return {call_.input + extent.offset + offset, 0,
            multicast                      ? route_.other_receivers()
            : item.peer != workspace_.rank ? 1U << item.peer
                                           : 0,
            workspace_.packet_offset(workspace_.rank, offset)};
  }

  [[nodiscard]] KINGPOST_INLINE Slots slots_at(std::uint32_t packet_offset) const {
    Slots slots;
    KINGPOST_UNROLL
    for (int peer = 0; peer < Ranks; ++peer) {
      slots.of_rank[peer] = workspace_.at<std::byte>(peer, packet_offset);
    }
    return slots;
  }

  KINGPOST_INLINE static void post(const Mailbox& mailbox, std::uint32_t targets,
                                   const Slots& slots, std::uint64_t word) {
    const Packet packet = mailbox.pack(word);
    KINGPOST_UNROLL
    for (int peer = 0; peer < Ranks; ++peer) {
      store_pair_if((targets >> peer & 1) != 0,
                    reinterpret_cast<Packet*>(slots.of_rank[peer] + mailbox.half_offset()), packet);
    }
  }

  /// Each lane expects from its peer the word that it has `sent`. Anything else, such as an
  /// exposure or a peer that is late, takes the general way.
  [[nodiscard]] KINGPOST_INLINE bool read_header(const Session<Team>& session,
                                                 std::uint64_t sent) const {
    constexpr int quick_polls = 16;
    const Mailbox& mailbox = session.mailbox();
    const int peer = smaller(lane() / 2, workspace_.size - 1);
    const Packet* const slot = mailbox.header(workspace_.rank, peer) + lane() % 2;
    const std::uint64_t other_ticket = fetch_other_ticket(workspace_, block_);
    if (lane() == 0) store_relaxed(&workspace_.local->modes, packet_mode);
    Packet packet = load_pair(slot);
    KINGPOST_NO_UNROLL
    for (int polls = 1; polls < quick_polls && !mailbox.is_fresh(packet); ++polls) {
      packet = load_pair(slot);
    }
    session.admit_after_headers(call_.plan, mailbox.is_fresh(packet));
    if (!session.is_alone(other_ticket)) return false;
    Header header;
    return (mailbox.is_fresh(packet) && Mailbox::unpack(packet) == sent) ||
           await_header<false>(mailbox, peer, call_.signature_word, call_.bytes, header);
  }

  /// `sent` is this thread's own contribution if the call is a multicast.
  template <bool Guarded = true>
  [[nodiscard]] KINGPOST_INLINE bool combine(const Mailbox& mailbox, std::uint64_t sent) const {
    const int rank = workspace_.rank;
    const Extent extent = route_.combined();
    const std::uint32_t offset = crew_.warp * row_bytes + crew_.lane_offset;
    if (offset >= extent.bytes) return true;
    std::byte* output = call_.output + extent.offset + offset;
    compute_now(output);
    if (!route_.is_multicast()) {
      sent = load_word(call_.input + route_.outgoing(rank).offset + offset);
    }

    // The slots that no peer fills count as arrived.
    Packet packets[Ranks];
    for (Patience patience;;) {
      KINGPOST_UNROLL
      for (int peer = 0; peer < Ranks; ++peer) {
        packets[peer] = {mailbox.flagged(0), mailbox.flagged(0)};
        if (peer < workspace_.size && peer != rank) {
          packets[peer] = load_pair(mailbox.packet(rank, peer, offset));
        }
      }
      int awaited = -1;
      KINGPOST_UNROLL
      for (int peer = 0; peer < Ranks; ++peer) {
        awaited = mailbox.is_fresh(packets[peer]) ? awaited : peer;
      }
      // Without a deadline the compiler would split the loop into one wait after another.
      if (!Guarded) compute_now(awaited);
      if (awaited < 0) break;
      if (Guarded && !keep_waiting(mailbox, awaited, patience)) return false;
    }

    const Reducer reducer(call_.reduction);
    typename Reducer::Total total = {};
    KINGPOST_UNROLL
    for (int peer = 0; peer < Ranks; ++peer) {
      if (peer == 0 || peer < workspace_.size) {
        fold(reducer, peer == 0, total, peer == rank ? sent : Mailbox::unpack(packets[peer]));
      }
    }
    const std::uint64_t result = reducer.finish(total);
    if (route_.is_relayed()) {
      post(mailbox, route_.other_receivers(),
           slots_at(workspace_.packet_offset(rank, workspace_.relay_offset() + offset)), result);
    }
    if (route_.receives()) store_word(output, result);
    return true;
  }

  [[nodiscard]] KINGPOST_INLINE bool place(const Mailbox& mailbox) const {
    const PeerItem item = peer_item(workspace_, crew_.warp);
    const Extent extent = route_.placed(item.peer);
    const std::uint32_t offset = item.tile * row_bytes + crew_.lane_offset;
    if (offset >= extent.bytes) return true;
    std::byte* output = call_.output + extent.offset + offset;
    compute_now(output);
    if (item.peer == workspace_.rank) {
      const std::byte* const own = call_.input + route_.outgoing(item.peer).offset + offset;
      if (own != output) store_word(output, load_word(own));
      return true;
    }
    const Packet* const slot = mailbox.packet(
        workspace_.rank, item.peer, (Reducer::reduces ? workspace_.relay_offset() : 0) + offset);
    for (Patience patience;;) {
      const Packet packet = load_pair(slot);
      if (mailbox.is_fresh(packet)) {
        store_word(output, Mailbox::unpack(packet));
        return true;
      }
      if (!keep_waiting(mailbox, item.peer, patience)) return false;
    }
  }

  const Workspace& workspace_;
  const Call& call_;
  const ShortRoute& route_;
  Team block_;
  Crew crew_;
};

}  // namespace kingpost::detail
