// Who gives which bytes to whom. This turns a collective's declaration into extents, and is all
// that the modes know of it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/protocol/workspace.hpp"

namespace kingpost::detail {

struct Extent {
  std::size_t offset = 0;
  std::size_t bytes = 0;
};

/// A rank's extents when counts are variable, indexed by peer.
struct PairTable {
  Extent outgoing[max_ranks];
  Extent incoming[max_ranks];
};

/// One team's part of something that several teams divide: `fraction` is 2^20 over their number.
struct Stripe {
  int team;
  std::uint32_t fraction;

  /// The most that any team gets of `bytes`.
  [[nodiscard]] KINGPOST_INLINE std::size_t width(std::size_t bytes) const {
    const std::size_t grains = (bytes + grain_bytes - 1) / grain_bytes;
    return ((grains * fraction + (1 << 20) - 1) >> 20) * grain_bytes;
  }

  /// This team's part of `whole`.
  [[nodiscard]] KINGPOST_INLINE Extent of(Extent whole) const {
    const std::size_t team_bytes = width(whole.bytes);
    const std::size_t begin = team * team_bytes;
    const std::size_t end = smaller((team + 1) * team_bytes, whole.bytes);
    return begin < end ? Extent{whole.offset + begin, end - begin} : Extent{};
  }
};

/// A whole-to-whole collective can be *relayed*: each owner gets one share from every sender and
/// passes the finished share on to the receivers. All-reduce is then a reduce-scatter followed by
/// an all-gather, and broadcast a scatter followed by one.
class Flow {
 public:
  /// With equal counts.
  KINGPOST_INLINE Flow(const Call& call, int rank, bool relayed)
      : call_(call), rank_(rank), relayed_(relayed) {}

  /// The same over `table`, keeping only the pairs that carry more than `above` bytes and at most
  /// `up_to`. A null table changes nothing.
  [[nodiscard]] KINGPOST_INLINE Flow over(const PairTable* table, std::size_t above = 0,
                                          std::size_t up_to = ~std::size_t{0}) const {
    Flow flow = *this;
    flow.table_ = table;
    flow.above_ = above;
    flow.up_to_ = up_to;
    return flow;
  }

  [[nodiscard]] KINGPOST_INLINE const Call& call() const { return call_; }
  [[nodiscard]] KINGPOST_INLINE bool is_relayed() const { return relayed_; }
  [[nodiscard]] KINGPOST_INLINE bool is_variable() const { return table_ != nullptr; }
  [[nodiscard]] KINGPOST_INLINE bool receives() const { return call_.receivers.contains(rank_); }

  [[nodiscard]] KINGPOST_INLINE bool is_receiver(int peer) const {
    return call_.receivers.contains(peer);
  }

  /// Whether every receiver gets the same bytes of this rank's input.
  [[nodiscard]] KINGPOST_INLINE bool is_multicast() const {
    return !relayed_ && call_.input_layout == Layout::whole;
  }

  /// The input that goes to `peer`.
  [[nodiscard]] KINGPOST_INLINE Extent outgoing(int peer) const {
    if (is_variable()) return kept(table_->outgoing[peer]);
    if (!call_.senders.contains(rank_)) return {};
    if (relayed_) return share(peer);
    return call_.receivers.contains(peer) ? part(call_.input_layout, peer) : Extent{};
  }

  /// In a multicast, the input that goes to every receiver.
  [[nodiscard]] KINGPOST_INLINE Extent multicast() const {
    return outgoing(call_.receivers.nth(0));
  }

  /// The output to which `peer` contributes.
  [[nodiscard]] KINGPOST_INLINE Extent incoming(int peer) const {
    if (is_variable()) return kept(table_->incoming[peer]);
    if (!call_.senders.contains(peer)) return {};
    if (relayed_) return share(rank_);
    return receives() ? part(call_.output_layout, peer) : Extent{};
  }

  /// The output that is combined here from all senders.
  [[nodiscard]] KINGPOST_INLINE Extent combined() const { return incoming(call_.senders.first); }

  /// The output that is copied as it comes from `peer`: its part, or in a relay its finished share.
  [[nodiscard]] KINGPOST_INLINE Extent placed(int peer) const {
    if (!relayed_) return incoming(peer);
    return peer != rank_ && receives() ? share(peer) : Extent{};
  }

  /// The share of a relayed buffer that `peer` owns.
  [[nodiscard]] KINGPOST_INLINE Extent share(int peer) const {
    if (!call_.owners.contains(peer)) return {};
    const std::size_t offset =
        smaller(call_.owners.index_of(peer) * call_.share_bytes, call_.bytes);
    return {offset, smaller(call_.share_bytes, call_.bytes - offset)};
  }

  /// A bound on the bytes between this rank and `peer`, either way, that both of them compute
  /// alike.
  [[nodiscard]] KINGPOST_INLINE std::size_t pair_bytes(int peer) const {
    if (is_variable()) return larger(outgoing(peer).bytes, incoming(peer).bytes);
    return relayed_ ? call_.share_bytes : call_.bytes;
  }

  /// The greatest `pair_bytes`.
  [[nodiscard]] KINGPOST_INLINE std::size_t longest() const {
    std::size_t bytes = pair_bytes(0);
    KINGPOST_NO_UNROLL
    for (int peer = 1; is_variable() && peer < call_.senders.count; ++peer) {
      bytes = larger(bytes, pair_bytes(peer));
    }
    return bytes;
  }

  /// The receivers in the order in which this rank serves them: itself first, if it is one. Ranks
  /// start at different peers, so that they do not all load one link at once.
  [[nodiscard]] KINGPOST_INLINE int receiver(int turn) const {
    const RankRun& receivers = call_.receivers;
    return receivers.nth(
        wrap((receives() ? receivers.index_of(rank_) : 0) + turn, receivers.count));
  }

 private:
  [[nodiscard]] KINGPOST_INLINE Extent part(Layout layout, int peer) const {
    return {layout == Layout::parts ? peer * (call_.bytes + call_.gap_bytes) : 0, call_.bytes};
  }

  [[nodiscard]] KINGPOST_INLINE Extent kept(Extent extent) const {
    return {extent.offset, extent.bytes > above_ && extent.bytes <= up_to_ ? extent.bytes : 0};
  }

  const Call& call_;
  int rank_;
  bool relayed_;
  const PairTable* table_ = nullptr;
  std::size_t above_ = 0;
  std::size_t up_to_ = 0;
};

KINGPOST_INLINE bool is_whole_to_whole(const Call& call) {
  return call.input_layout == Layout::whole && call.output_layout == Layout::whole;
}

}  // namespace kingpost::detail
