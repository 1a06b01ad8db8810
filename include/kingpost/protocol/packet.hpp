// The packet mode, for small calls: data and flag travel in one store, straight into the receiver's
// memory. There is no fence and no barrier, and all warps of the grid work alone.
//
// A packet's place depends only on its sender and offset, so ranks need not agree on a grid. A
// word that is both read and written in place is handled by one thread throughout.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kingpost/atom/reducer.hpp"
#include "kingpost/detail/team.hpp"
#include "kingpost/protocol/header.hpp"
#include "kingpost/protocol/session.hpp"
#include "kingpost/protocol/short_route.hpp"

namespace kingpost::detail {

/// How a thread walks a buffer: it holds `Rows` words at a time, one from each row of a warp's
/// tile.
template <int Rows, bool Aligned>
struct WordTile {
  static constexpr int rows = Rows;
  static constexpr std::uint32_t row_bytes = 8 * warp_width;
  static constexpr std::uint32_t bytes = Rows * row_bytes;

  /// The offset of this thread's word in the first row, and the buffer's length.
  std::uint32_t first;
  std::uint32_t end;

  [[nodiscard]] KINGPOST_INLINE bool has(int row) const { return first + row * row_bytes < end; }

  /// Rows past the end repeat the first, so that loads need no condition.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t offset(int row) const {
    return row > 0 && has(row) ? first + row * row_bytes : first;
  }

  [[nodiscard]] KINGPOST_INLINE std::uint64_t load(const std::byte* buffer, int row) const {
    const std::byte* const address = buffer + offset(row);
    return is_whole(address, row) ? load_word(address) : load_bytes(address, end - offset(row));
  }

  KINGPOST_INLINE void store(std::byte* buffer, int row, std::uint64_t word) const {
    std::byte* const address = buffer + offset(row);
    if (is_whole(address, row)) {
      store_word(address, word);
    } else {
      store_bytes(address, end - offset(row), word);
    }
  }

 private:
  [[nodiscard]] KINGPOST_INLINE bool is_whole(const std::byte* address, int row) const {
    return Aligned || (address_of(address) % 8 == 0 && end - offset(row) >= 8);
  }
};

/// How the words of a tile come from the input and go to the output. A fused operation has its own.
struct PlainBuffers {
  template <class Tile>
  KINGPOST_INLINE static std::uint64_t load(const Call& call, Extent extent, const Tile& tile,
                                            int row) {
    return tile.load(call.input + extent.offset, row);
  }

  template <class Tile>
  KINGPOST_INLINE static void store(const Call& call, Extent extent, const Tile& tile, int row,
                                    std::uint64_t word) {
    tile.store(call.output + extent.offset, row, word);
  }
};

/// `Route` is a Flow or a ShortRoute. `Rows` is the tile of the steps that take one peer at a time.
/// The steps that take all peers hold `Sources` times `CombinedRows` packets.
template <class Route, int Rows, int Sources, int CombinedRows, class Buffers = PlainBuffers>
class Packets {
 public:
  KINGPOST_INLINE Packets(const Mailbox& mailbox, Crew crew, const Call& call, const Route& route,
                          Buffers buffers = {})
      : mailbox_(mailbox),
        call_(call),
        route_(route),
        buffers_(buffers),
        crew_(crew),
        longest_(static_cast<std::uint32_t>(route.longest())) {}

  /// Never waits.
  KINGPOST_INLINE void send() const {
    if (route_.is_multicast()) {
      send_to_all();
    } else {
      send_parts();
    }
  }

  template <class Reducer>
  [[nodiscard]] KINGPOST_INLINE bool receive(const Reducer& reducer) const {
    if ((Reducer::reduces || route_.is_relayed()) && !combine(reducer)) return false;
    return (Reducer::reduces && !route_.is_relayed()) || place();
  }

  /// Only the first hop of a relay. The other owners' shares are left in their packets.
  template <class Reducer>
  [[nodiscard]] KINGPOST_INLINE bool relay(const Reducer& reducer) const {
    return combine(reducer);
  }

 private:
  /// A ShortRoute is aligned, and comes with `Sources` that cover its ranks.
  static constexpr bool is_short = std::is_same_v<Route, ShortRoute>;
  using PeerTile = WordTile<Rows, is_short>;
  using CombinedTile = WordTile<CombinedRows, is_short>;

  /// Calls `visit(peer, first)` for this warp's tiles of all pairs, while it returns
  /// true.
  template <class Visit>
  KINGPOST_INLINE bool for_each_peer_tile(Visit visit) const {
    KINGPOST_NO_UNROLL
    for (std::uint32_t index = crew_.warp;; index += crew_.warps) {
      const PeerItem item = peer_item(mailbox_.workspace(), index);
      if (item.tile * PeerTile::bytes >= longest_) return true;
      if (!visit(item.peer, item.tile * PeerTile::bytes + crew_.lane_offset)) {
        return false;
      }
    }
  }

  template <class Tile>
  KINGPOST_INLINE void post(int peer, std::uint32_t slot_offset, const Tile& tile,
                            const std::uint64_t (&words)[Tile::rows]) const {
    Packet* const packets = mailbox_.packet(peer, mailbox_.rank(), slot_offset + tile.first);
    KINGPOST_UNROLL
    for (int row = 0; row < Tile::rows; ++row) {
      if (row == 0 || tile.has(row)) {
        store_pair(packets + std::ptrdiff_t{row} * warp_width, mailbox_.pack(words[row]));
      }
    }
  }

  KINGPOST_INLINE void post_to_receivers(std::uint32_t slot_offset, const CombinedTile& tile,
                                         const std::uint64_t (&words)[CombinedRows]) const {
    KINGPOST_NO_UNROLL
    for (int distance = 1; distance < mailbox_.size(); ++distance) {
      const int peer = mailbox_.workspace().peer_after(distance);
      if (route_.is_receiver(peer)) post(peer, slot_offset, tile, words);
    }
  }

  template <class Tile>
  KINGPOST_INLINE void load(Extent extent, const Tile& tile,
                            std::uint64_t (&words)[Tile::rows]) const {
    KINGPOST_UNROLL
    for (int row = 0; row < Tile::rows; ++row) {
      words[row] = buffers_.load(call_, extent, tile, row);
    }
  }

  template <class Tile>
  KINGPOST_INLINE void store(Extent extent, const Tile& tile,
                             const std::uint64_t (&words)[Tile::rows]) const {
    KINGPOST_UNROLL
    for (int row = 0; row < Tile::rows; ++row) {
      if (row == 0 || tile.has(row)) buffers_.store(call_, extent, tile, row, words[row]);
    }
  }

  KINGPOST_INLINE void send_to_all() const {
    const Extent extent = route_.multicast();
    KINGPOST_NO_UNROLL
    for (CombinedTile tile = first_tile(extent); tile.has(0);
         tile.first += crew_.warps * CombinedTile::bytes) {
      std::uint64_t words[CombinedRows];
      load(extent, tile, words);
      post_to_receivers(0, tile, words);
    }
  }

  KINGPOST_INLINE void send_parts() const {
    for_each_peer_tile([&](int peer, std::uint32_t first) {
      const Extent extent = route_.outgoing(peer);
      const PeerTile tile = {first, static_cast<std::uint32_t>(extent.bytes)};
      if (peer != mailbox_.rank() && tile.has(0)) {
        std::uint64_t words[Rows];
        load(extent, tile, words);
        post(peer, 0, tile, words);
      }
      return true;
    });
  }

  /// Copies each peer's packets to their place in the output.
  [[nodiscard]] KINGPOST_INLINE bool place() const {
    return for_each_peer_tile([&](int peer, std::uint32_t first) {
      const Extent extent = route_.placed(peer);
      PeerTile tile = {first, static_cast<std::uint32_t>(extent.bytes)};
      std::uint64_t words[Rows];
      if (peer == mailbox_.rank()) {
        const Extent own = route_.outgoing(peer);
        // Variable counts that disagree with each other are yet to be caught.
        tile.end = smaller(tile.end, static_cast<std::uint32_t>(own.bytes));
        if (!tile.has(0) || call_.input + own.offset == call_.output + extent.offset) {
          return true;
        }
        load(own, tile, words);
      } else {
        if (!tile.has(0)) return true;
        const std::uint32_t slot_offset =
            route_.is_relayed() ? mailbox_.workspace().relay_offset() : 0;
        for (Patience patience; !poll(peer, slot_offset, tile, words);) {
          if (!keep_waiting(mailbox_, peer, patience)) return false;
        }
      }
      store(extent, tile, words);
      return true;
    });
  }

  /// Whether all of the tile's packets from `peer` have arrived.
  template <class Tile>
  KINGPOST_INLINE bool poll(int peer, std::uint32_t slot_offset, const Tile& tile,
                            std::uint64_t (&words)[Tile::rows]) const {
    Packet packets[Tile::rows];
    fetch(peer, slot_offset, tile, packets);
    return open(packets, words);
  }

  template <class Tile>
  KINGPOST_INLINE void fetch(int peer, std::uint32_t slot_offset, const Tile& tile,
                             Packet (&packets)[Tile::rows]) const {
    KINGPOST_UNROLL
    for (int row = 0; row < Tile::rows; ++row) {
      packets[row] =
          load_pair(mailbox_.packet(mailbox_.rank(), peer, slot_offset + tile.offset(row)));
    }
  }

  template <int Count>
  KINGPOST_INLINE bool open(const Packet (&packets)[Count], std::uint64_t (&words)[Count]) const {
    bool fresh = true;
    KINGPOST_UNROLL
    for (int row = 0; row < Count; ++row) {
      fresh &= mailbox_.is_fresh(packets[row]);
      words[row] = Mailbox::unpack(packets[row]);
    }
    return fresh;
  }

  /// Folds the senders' words in rank order, into the output and, in a relay, on to the receivers.
  template <class Reducer>
  [[nodiscard]] KINGPOST_INLINE bool combine(const Reducer& reducer) const {
    constexpr int sources = Reducer::reduces ? Sources : 1;
    const int begin = Reducer::reduces ? 0 : call_.senders.first;
    const int end = Reducer::reduces ? mailbox_.size() : begin + 1;
    const int rank = mailbox_.rank();
    const Extent extent = route_.combined();
    KINGPOST_NO_UNROLL
    for (CombinedTile tile = first_tile(extent); tile.has(0);
         tile.first += crew_.warps * CombinedTile::bytes) {
      // Every rank sends in a reduction. The only sender of a relayed copy owns no share.
      std::uint64_t own[CombinedRows] = {};
      if constexpr (Reducer::reduces) load(route_.outgoing(rank), tile, own);

      typename Reducer::Total totals[CombinedRows] = {};
      KINGPOST_NO_UNROLL
      for (int first = begin; is_short ? first == begin : first < end; first += sources) {
        std::uint64_t words[sources][CombinedRows];
        for (Patience patience;;) {
          // All loads go out before the first is looked at.
          Packet packets[sources][CombinedRows] = {};
          KINGPOST_UNROLL
          for (int i = 0; i < sources; ++i) {
            if (first + i < end && first + i != rank) fetch(first + i, 0, tile, packets[i]);
          }
          int awaited = -1;
          KINGPOST_UNROLL
          for (int i = 0; i < sources; ++i) {
            if (!open(packets[i], words[i]) && first + i < end && first + i != rank) {
              awaited = first + i;
            }
          }
          if (awaited < 0) break;
          if (!keep_waiting(mailbox_, awaited, patience)) return false;
        }
        KINGPOST_UNROLL
        for (int i = 0; i < sources; ++i) {
          if (first + i >= end) break;
          KINGPOST_UNROLL
          for (int row = 0; row < CombinedRows; ++row) {
            fold(reducer, i == 0 && first == begin, totals[row],
                 first + i == rank ? own[row] : words[i][row]);
          }
        }
      }

      std::uint64_t results[CombinedRows];
      KINGPOST_UNROLL
      for (int row = 0; row < CombinedRows; ++row) results[row] = reducer.finish(totals[row]);
      if (route_.is_relayed()) {
        post_to_receivers(mailbox_.workspace().relay_offset(), tile, results);
      }
      if (route_.receives()) store(extent, tile, results);
    }
    return true;
  }

  [[nodiscard]] KINGPOST_INLINE CombinedTile first_tile(Extent extent) const {
    return {crew_.warp * CombinedTile::bytes + crew_.lane_offset,
            static_cast<std::uint32_t>(extent.bytes)};
  }

  Mailbox mailbox_;
  const Call& call_;
  const Route& route_;
  Buffers buffers_;
  Crew crew_;
  std::uint32_t longest_;
};

/// For any alignment and number of ranks.
template <class Buffers = PlainBuffers>
using GeneralPackets = std::conditional_t<warp_width == 1, Packets<Flow, 8, 2, 8, Buffers>,
                                          Packets<Flow, 2, 4, 1, Buffers>>;

/// For the herald's last threads, one for each peer. It never waits.
template <class Team>
KINGPOST_INLINE void send_fingerprints(const Session<Team>& session, const Team& block,
                                       const Call& call, ModeBit mode) {
  const Mailbox& mailbox = session.mailbox();
  on_last_threads(block, session.is_herald() ? mailbox.size() : 0, [&](int peer) {
    send_fingerprint(mailbox, peer, {call.signature_word, call.bytes});
    if (peer == 0) store_relaxed(&mailbox.workspace().local->modes, mode);
    return true;
  });
}

/// The same threads then check the peers'. The result differs between threads.
template <class Team>
KINGPOST_INLINE bool await_fingerprints(const Session<Team>& session, const Team& block,
                                        const Call& call) {
  const Mailbox& mailbox = session.mailbox();
  return on_last_threads(block, session.is_herald() ? mailbox.size() : 0, [&](int peer) {
    Header header;
    return await_header<false>(mailbox, peer, call.signature_word, call.bytes, header);
  });
}

/// A whole call with equal counts that is known to travel as packets. Every thread of every block
/// calls it, and learns whether its block succeeded.
template <class PacketMode, class Route, class Team, class Reducer, class Buffers = PlainBuffers>
KINGPOST_INLINE bool run_packets(const Workspace& workspace, const Call& call, const Route& route,
                                 const Team& block, const Reducer& reducer, Buffers buffers = {}) {
  const Session session(workspace, block, arrive(workspace, block));
  session.admit_before_headers(call.plan);

  bool succeeded = session.is_open();
  if (succeeded) {
    send_fingerprints(session, block, call, packet_mode);
    const std::uint64_t other_ticket = fetch_other_ticket(workspace, block);
    const PacketMode packets(session.mailbox(), Crew(block), call, route, buffers);
    packets.send();
    succeeded = session.is_alone(other_ticket) && await_fingerprints(session, block, call);
    session.admit_after_headers(call.plan, succeeded);
    succeeded = succeeded && packets.receive(reducer);
  }
  return session.leave(succeeded, call);
}

}  // namespace kingpost::detail
