// Variable counts: a block reads the lists, checks them and builds its PairTable. Lists on the
// device are seen by nobody else, so nothing here may be taken on trust.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/detail/team.hpp"
#include "kingpost/protocol/header.hpp"
#include "kingpost/protocol/session.hpp"

namespace kingpost::detail {

/// A number of elements for each rank.
struct CountList {
  enum class Kind : std::uint8_t { absent, embedded, int32, int64 };
  /// For int32 and int64: on the device.
  void* values = nullptr;
  /// For embedded: the index of rank 0's value among those that travel with the launch.
  std::uint16_t first = 0;
  Kind kind = Kind::absent;

  [[nodiscard]] KINGPOST_INLINE bool given() const { return kind != Kind::absent; }

  [[nodiscard]] KINGPOST_INLINE bool is_on_device() const { return kind > Kind::embedded; }

  [[nodiscard]] KINGPOST_INLINE std::int64_t get(const std::int64_t* embedded, int rank) const {
    if (kind == Kind::int32) return static_cast<const std::int32_t*>(values)[rank];
    if (kind == Kind::int64) return static_cast<const std::int64_t*>(values)[rank];
    return embedded[first + rank];
  }

  KINGPOST_INLINE void set(int rank, std::int64_t value) const {
    if (kind == Kind::int32) {
      static_cast<std::int32_t*>(values)[rank] = static_cast<std::int32_t>(value);
    }
    if (kind == Kind::int64) static_cast<std::int64_t*>(values)[rank] = value;
  }
};

/// The lists of one buffer. A whole buffer takes this rank's count from them.
struct CountSide {
  CountList counts;
  CountList offsets;
};

struct VariableCounts {
  CountSide send;
  /// Without counts, they are learned from the headers and written to `received`.
  CountSide recv;
  CountList received;
  /// An element has 2^element_shift bytes.
  std::uint8_t element_shift = 0;
  /// The buffers overlap, which is right only if this rank's part is the same memory in both.
  bool in_place = false;
  /// The host has replaced its lists by each peer's outgoing and incoming Extent: four values.
  bool is_tabulated = false;

  [[nodiscard]] KINGPOST_INLINE bool reads_device() const {
    return send.counts.is_on_device() || send.offsets.is_on_device() ||
           recv.counts.is_on_device() || recv.offsets.is_on_device();
  }
};

KINGPOST_INLINE Extent tabulated_extent(const std::int64_t* embedded, int index) {
  const std::int64_t* const values = embedded + std::ptrdiff_t{2} * index;
  return {static_cast<std::size_t>(values[0]), static_cast<std::size_t>(values[1])};
}

template <class Team>
class CountReader {
 public:
  /// Only a fault needs `arrival`, so the lists are read while it is still on its way.
  KINGPOST_INLINE CountReader(const Workspace& workspace, const Arrival& arrival, const Team& block,
                              const Call& call, const VariableCounts& lists,
                              const std::int64_t* embedded)
      : workspace_(workspace),
        arrival_(arrival),
        block_(block),
        call_(call),
        lists_(lists),
        embedded_(embedded) {}

  /// Fills the table, all but the receiving side if that has no counts. The whole block calls it,
  /// and gets one answer. The two sides are read by different warps.
  KINGPOST_INLINE bool read(PairTable& table) const {
    const bool knows_recv = lists_.recv.counts.given();
    const int ranks = workspace_.size;
    if (lists_.is_tabulated) {
      return for_each_peer([&](int peer) {
        table.outgoing[peer] = tabulated_extent(embedded_, 2 * peer);
        table.incoming[peer] = tabulated_extent(embedded_, 2 * peer + 1);
        return true;
      });
    }
    return block_.all(
               on_first_threads(
                   block_, ranks,
                   [&](int peer) { return fetch(false, peer, table.outgoing[peer]); }) &&
               on_last_threads(block_, ranks,
                               [&](int peer) { return fetch(true, peer, table.incoming[peer]); }) &&
               !arrival_.is_alarmed()) &&
           block_.all(
               on_first_threads(block_, ranks,
                                [&](int peer) { return locate(false, peer, table.outgoing); }) &&
               on_last_threads(block_, knows_recv ? ranks : 0,
                               [&](int peer) { return locate(true, peer, table.incoming); })) &&
           (!knows_recv || check_overlap(table));
  }

  /// Completes the receiving side with the sizes from the headers.
  KINGPOST_INLINE bool accept_learned(const Header* headers, PairTable& table) const {
    return for_each_peer([&](int peer) {
             table.incoming[peer].bytes = headers[peer].fingerprint.bytes;
             return true;
           }) &&
           for_each_peer([&](int peer) {
             const auto count =
                 static_cast<std::int64_t>(table.incoming[peer].bytes >> lists_.element_shift);
             constexpr std::int64_t int32_limit = 0x7fffffff;
             if (lists_.received.kind == CountList::Kind::int32 && count > int32_limit) {
               return refuse(FaultKind::bad_recv_count, peer, count, int32_limit);
             }
             if (block_.index() == 0) lists_.received.set(peer, count);
             return locate(true, peer, table.incoming);
           }) &&
           check_overlap(table);
  }

 private:
  template <class Visit>
  KINGPOST_INLINE bool for_each_peer(Visit visit) const {
    return block_.all(on_first_threads(block_, workspace_.size, visit));
  }

  KINGPOST_INLINE bool refuse(FaultKind kind, int peer, std::int64_t found,
                              std::int64_t limit) const {
    // After an alarm the lists may be poison.
    if (!arrival_.is_alarmed()) {
      report(workspace_, {kind, peer, arrival_.epoch(), found, limit, call_.signature.operation});
    }
    return false;
  }

  [[nodiscard]] KINGPOST_INLINE std::int64_t capacity(bool receiving) const {
    return static_cast<std::int64_t>(
        (receiving ? call_.output_capacity_bytes : call_.input_capacity_bytes) >>
        lists_.element_shift);
  }

  [[nodiscard]] KINGPOST_INLINE bool is_whole(bool receiving) const {
    return (receiving ? call_.output_layout : call_.input_layout) == Layout::whole;
  }

  /// Reads one part's size. Its offset is left as listed, for `locate`.
  KINGPOST_INLINE bool fetch(bool receiving, int peer, Extent& extent) const {
    const CountSide& side = receiving ? lists_.recv : lists_.send;
    const int index = is_whole(receiving) ? workspace_.rank : peer;
    const std::int64_t count = side.counts.given() ? side.counts.get(embedded_, index) : 0;
    const std::int64_t offset = side.offsets.given() ? side.offsets.get(embedded_, peer) : 0;
    extent = {static_cast<std::size_t>(offset), static_cast<std::size_t>(count)
                                                    << lists_.element_shift};
    return (count >= 0 && count <= capacity(receiving)) ||
           refuse(receiving ? FaultKind::bad_recv_count : FaultKind::bad_send_count, index, count,
                  capacity(receiving));
  }

  /// Sets one part's offset, from the list or from the sizes before it.
  KINGPOST_INLINE bool locate(bool receiving, int peer, Extent* extents) const {
    if (is_whole(receiving)) return true;
    const CountList& offsets = (receiving ? lists_.recv : lists_.send).offsets;
    const int shift = lists_.element_shift;
    const auto count = static_cast<std::int64_t>(extents[peer].bytes >> shift);
    std::int64_t offset = 0;
    if (offsets.given()) {
      offset = static_cast<std::int64_t>(extents[peer].offset);
      if (offset < 0 || offset > capacity(receiving) - count) {
        return refuse(receiving ? FaultKind::bad_recv_offset : FaultKind::bad_send_offset, peer,
                      offset, capacity(receiving) - count);
      }
    } else {
      KINGPOST_NO_UNROLL
      for (int before = 0; before < peer; ++before) {
        offset += static_cast<std::int64_t>(extents[before].bytes >> shift);
      }
      if (count > capacity(receiving) - offset) {
        return refuse(receiving ? FaultKind::bad_recv_count : FaultKind::bad_send_count, peer,
                      count, larger<std::int64_t>(capacity(receiving) - offset, 0));
      }
    }
    extents[peer].offset = static_cast<std::size_t>(offset) << shift;
    return true;
  }

  [[nodiscard]] KINGPOST_INLINE bool check_overlap(const PairTable& table) const {
    if (!lists_.in_place && !lists_.recv.offsets.given()) return true;
    return for_each_peer([&](int peer) {
      const Extent part = table.incoming[peer];
      if (lists_.in_place) {
        return peer != workspace_.rank || part.bytes == 0 ||
               call_.input + table.outgoing[peer].offset == call_.output + part.offset ||
               refuse(FaultKind::buffers_overlap, peer, 0, 0);
      }
      KINGPOST_NO_UNROLL
      for (int other = 0; other < peer; ++other) {
        const Extent earlier = table.incoming[other];
        if (larger(part.offset, earlier.offset) <
            smaller(part.offset + part.bytes, earlier.offset + earlier.bytes)) {
          return refuse(FaultKind::parts_overlap, peer, other, 0);
        }
      }
      return true;
    });
  }

  const Workspace& workspace_;
  const Arrival& arrival_;
  Team block_;
  const Call& call_;
  const VariableCounts& lists_;
  const std::int64_t* embedded_;
};

}  // namespace kingpost::detail
