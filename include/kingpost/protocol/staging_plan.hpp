// What one team moves in each step of the staged mode. It is worked out once for whole stripes, and
// a step only moves the addresses along.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/work_list.hpp"
#include "kingpost/detail/team.hpp"
#include "kingpost/protocol/flow.hpp"

namespace kingpost::detail {

/// The cells in one set. A pushed chunk lies with its receiver, in a cell for each sender. A pulled
/// one lies with its sender, who stores it just once if all receivers want the same bytes.
struct StagingCells {
  /// Whether one cell of the sender's serves all receivers.
  bool is_shared;
  int first_hop;
  int relay;

  /// The call's roles, direction and route must be set.
  KINGPOST_INLINE StagingCells(const Call& call, int ranks) {
    const bool pulls = call.plan.staged_direction == Direction::pull;
    is_shared = pulls && call.input_layout == Layout::whole && !call.plan.relayed;
    first_hop = is_shared || (!pulls && call.senders.count == 1) ? 1 : larger(ranks - 1, 1);
    relay = call.plan.relayed ? (pulls ? 1 : ranks - 1) : 0;
  }
};

/// It lies in shared memory. Three of the team's warps each tend one part of it: the sends, the
/// placings and the reduction.
class StagingPlan {
 public:
  /// The direct mode borrows it.
  WorkList list;

  /// For all threads of the team. It needs no epoch.
  template <class Reducer, class Team>
  KINGPOST_INLINE void draw_up(const Workspace& workspace, const Team& team, const Flow& flow) {
    const Geometry geometry(workspace, team.index(), flow);
    on_warp_from_end(team, 0, workspace.size, [&](int index) { draw_up_send(geometry, index); });
    on_warp_from_end(team, 1, workspace.size,
                     [&](int index) { draw_up_place<Reducer>(geometry, index); });
    on_warp_from_end(team, 2, workspace.size,
                     [&](int index) { draw_up_reduction<Reducer>(geometry, index); });
    on_warp_from_end(team, 3, workspace.size, [&](int peer) {
      widths_[peer] = peer == workspace.rank ? 0 : geometry.stripe.width(flow.pair_bytes(peer));
    });
  }

  /// For all threads, right after `draw_up`: makes the list that of step 0.
  template <class Team>
  KINGPOST_INLINE void start(const Team& team, int ranks, std::uint32_t half_offset) {
    on_warp_from_end(team, 0, ranks, [&](int index) { send(index).destination += half_offset; });
  }

  /// For all threads, between two barriers: makes the list that of the next step.
  template <class Team>
  KINGPOST_INLINE void advance(const Team& team, const Plan& plan, std::uint32_t half_offset,
                               std::uint32_t step) {
    // Step s writes set s % 2 and reads the other.
    const std::ptrdiff_t flip = step % 2 == 1 ? set_bytes_ : -set_bytes_;
    on_warp_from_end(team, 0, sends_, [&](int index) {
      Transfer& transfer = send(index);
      transfer = {transfer.source + transfer.bytes, transfer.destination + flip,
                  chunk(plan, send_bytes_[index], step)};
    });
    on_warp_from_end(team, 1, step < hops(plan) ? 0 : places_, [&](int index) {
      Transfer& transfer = place(index);
      const std::ptrdiff_t cell_move = step == hops(plan) ? half_offset : -flip;
      transfer = {
          transfer.source +
              (index == own_place_ ? static_cast<std::ptrdiff_t>(transfer.bytes) : cell_move),
          transfer.destination + transfer.bytes,
          chunk(plan, place_bytes_[index], step - hops(plan))};
    });
    const std::size_t reduce_bytes = chunk(plan, reduce_bytes_, step - 1);
    on_warp_from_end(
        team, 2, reduce_bytes == 0 ? 0 : larger(list.source_count, list.destination_count),
        [&](int index) {
          const std::ptrdiff_t user_move = step == 1 ? 0 : plan.chunk_bytes;
          if (index < list.source_count) {
            list.sources[index] += index == own_source_ ? user_move
                                   : step == 1          ? half_offset
                                                        : -flip;
          }
          if (index < list.destination_count) {
            list.destinations[index] += index < keeps_ ? user_move : step == 1 ? half_offset : flip;
          }
        });
    on_warp_from_end(team, 2, 1, [&](int /*index*/) {
      list.reduce_bytes = reduce_bytes;
      select(plan, chunk(plan, longest_, step) == 0 ? 0 : sends_, step < hops(plan) ? 0 : places_);
    });
  }

  /// Whether `step` has anything to do.
  [[nodiscard]] KINGPOST_INLINE bool has(const Plan& plan, std::uint32_t step) const {
    return reaches(plan, longest_, step);
  }

  /// Whether this rank and `peer` wait for each other before `step`. Both get the same answer.
  [[nodiscard]] KINGPOST_INLINE bool needs(const Plan& plan, int peer, std::uint32_t step) const {
    return reaches(plan, widths_[peer], step);
  }

 private:
  struct Geometry {
    const Workspace& workspace;
    Flow flow;
    Stripe stripe;
    StagingCells cells;

    KINGPOST_INLINE Geometry(const Workspace& in, int team, const Flow& of)
        : workspace(in),
          flow(of),
          stripe{team, of.call().plan.team_fraction},
          cells(of.call(), in.size) {}

    [[nodiscard]] KINGPOST_INLINE std::uint32_t set_bytes() const {
      return (cells.first_hop + cells.relay) * flow.call().plan.cell_bytes();
    }

    /// The cell on the way from `sender` to `receiver`, in the first half.
    [[nodiscard]] KINGPOST_INLINE std::byte* cell(int set, bool relay, int sender,
                                                  int receiver) const {
      const Plan& plan = flow.call().plan;
      const int owner = plan.staged_direction == Direction::pull ? sender : receiver;
      const int other = sender + receiver - owner;
      const bool shared_by_all = (relay ? cells.relay : cells.first_hop) == 1;
      const int index =
          (relay ? cells.first_hop : 0) + (shared_by_all ? 0 : other - (other > owner ? 1 : 0));
      return workspace.at<std::byte>(owner, workspace.staging_offset +
                                                (2 * stripe.team + set) * set_bytes() +
                                                index * plan.cell_bytes());
    }

    [[nodiscard]] KINGPOST_INLINE const std::byte* own_input() const {
      return flow.call().input + stripe.of(flow.outgoing(workspace.rank)).offset;
    }
  };

  KINGPOST_INLINE static std::uint32_t hops(const Plan& plan) { return plan.relayed ? 2 : 1; }

  /// The size of a stripe's chunk number `index`.
  KINGPOST_INLINE static std::size_t chunk(const Plan& plan, std::size_t stripe_bytes,
                                           std::uint32_t index) {
    const std::size_t start = std::size_t{index} * plan.chunk_bytes;
    return start < stripe_bytes ? smaller<std::size_t>(stripe_bytes - start, plan.chunk_bytes) : 0;
  }

  KINGPOST_INLINE static bool reaches(const Plan& plan, std::size_t width, std::uint32_t step) {
    return chunk(plan, width, larger(step, hops(plan)) - hops(plan)) != 0;
  }

  // Sends grow down from the middle of the list and placings up, so a step can take either or both.
  KINGPOST_INLINE Transfer& send(int index) { return list.transfers[max_ranks - 1 - index]; }
  KINGPOST_INLINE Transfer& place(int index) { return list.transfers[max_ranks + index]; }

  KINGPOST_INLINE void select(const Plan& plan, int sends, int places) {
    list.first_transfer = max_ranks - sends;
    list.transfer_count = sends + places;
    list.longest_bytes = sends + places == 0 ? 0 : chunk(plan, longest_, 0);
  }

  KINGPOST_INLINE void draw_up_send(const Geometry& geometry, int index) {
    const Flow& flow = geometry.flow;
    const Call& call = flow.call();
    const Workspace& workspace = geometry.workspace;
    const int own_turn = flow.receives() ? 1 : 0;
    const int sends =
        smaller(flow.is_multicast() ? call.receivers.count - own_turn : workspace.size - 1,
                geometry.cells.is_shared ? 1 : max_ranks);
    send(index).destination = workspace.base;
    if (index < sends) {
      const int peer =
          flow.is_multicast() ? flow.receiver(own_turn + index) : workspace.peer_after(index + 1);
      const Extent from = geometry.stripe.of(flow.outgoing(peer));
      send_bytes_[index] = from.bytes;
      send(index) = {call.input + from.offset, geometry.cell(0, false, workspace.rank, peer),
                     chunk(call.plan, from.bytes, 0)};
    }
    if (index == 0) {
      sends_ = sends;
      set_bytes_ = geometry.set_bytes();
      longest_ = geometry.stripe.width(flow.longest());
      list.reduce_bytes = 0;
      select(call.plan, sends, 0);
    }
  }

  template <class Reducer>
  KINGPOST_INLINE void draw_up_place(const Geometry& geometry, int index) {
    const Flow& flow = geometry.flow;
    const Workspace& workspace = geometry.workspace;
    const bool relayed = flow.is_relayed();
    // The last, which a relay does not have, copies this rank's own part.
    const int places = relayed ? workspace.size - 1 : Reducer::reduces ? 0 : workspace.size;
    if (index == 0) {
      places_ = places;
      own_place_ = workspace.size - 1;
    }
    if (index >= places) return;
    const int peer = workspace.peer_after(index + 1);
    const Extent to = geometry.stripe.of(flow.placed(peer));
    place_bytes_[index] = to.bytes;
    place(index) = {peer == workspace.rank
                        ? geometry.own_input()
                        : geometry.cell(relayed ? 1 : 0, relayed, peer, workspace.rank),
                    flow.call().output + to.offset, 0};
  }

  template <class Reducer>
  KINGPOST_INLINE void draw_up_reduction(const Geometry& geometry, int index) {
    const Flow& flow = geometry.flow;
    const Call& call = flow.call();
    const int rank = geometry.workspace.rank;
    const Extent to =
        Reducer::reduces || flow.is_relayed() ? geometry.stripe.of(flow.combined()) : Extent{};
    const int keeps = flow.receives() ? 1 : 0;
    const int destinations = keeps + smaller(geometry.cells.relay, call.receivers.count - keeps);
    if (index == 0) {
      reduce_bytes_ = to.bytes;
      own_source_ = rank - call.senders.first;
      keeps_ = keeps;
      list.source_count = call.senders.count;
      list.destination_count = destinations;
    }
    if (to.bytes == 0) return;
    if (index < call.senders.count) {
      const int sender = call.senders.first + index;
      list.sources[index] =
          sender == rank ? geometry.own_input() : geometry.cell(0, false, sender, rank);
    }
    if (index < destinations) {
      list.destinations[index] = index < keeps ? call.output + to.offset
                                               : geometry.cell(1, true, rank, flow.receiver(index));
    }
  }

  // Sizes of whole stripes.
  std::size_t send_bytes_[max_ranks];
  std::size_t place_bytes_[max_ranks];
  std::size_t reduce_bytes_;
  /// A bound on the stripes between this rank and each peer, and on all of them.
  std::size_t widths_[max_ranks];
  std::size_t longest_;
  std::ptrdiff_t set_bytes_;
  int sends_;
  int places_;
  // The entries that lie in the user's buffers and not in cells.
  int own_place_;
  int own_source_;
  int keeps_;
};

}  // namespace kingpost::detail
