// Chooses replicas and their quotas. It uses integers alone, so every device gives the same plan.
//
// A trial has a target for the busiest rank. It fills a light rank up to the target from the
// largest expert of one heavy rank, as in building an alias table: that rank may become light by
// it, and is then filled in its turn. So one spare slot a rank usually suffices. A step fills its
// taker or empties its expert, and takers never give, so no expert comes to a rank twice.
//
// One warp runs a trial, with the ranks in its lanes' registers. The first trials aim at the mean.
// Only if they miss do further rounds search for the lowest target that can be met.
#pragma once

#include <cstdint>

#include "moe/placement.hpp"
#include "moe/warp.hpp"

namespace kingpost::detail::mixture {

/// Loads are counted in units so large that a rank's fit in these bits, beside an expert's number.
inline constexpr int unit_bits = 32 - expert_bits;
inline constexpr int trial_count = 4;

struct Outcome {
  std::uint32_t busiest;
  int replicas;
};

struct TrialScratch {
  /// By position: the units that are still with the master.
  std::uint32_t left[expert_limit];
  /// With positions for experts, and units for tokens.
  Share shares[replica_limit];
  Outcome outcome;
};

struct PlannerScratch {
  TrialScratch trials[trial_count];
  std::uint64_t tokens[max_ranks];
  /// Each rank's largest expert, as `rank_expert` gives it.
  std::uint32_t largest[max_ranks];
};

KINGPOST_INLINE std::uint32_t rank_expert(std::uint32_t units, int position) {
  return units << expert_bits | (expert_limit - 1 - position);
}

/// A value for each rank, spread over a warp's lanes.
struct ByRank {
  static constexpr int held = (max_ranks + warp_width - 1) / warp_width;
  std::uint32_t at[held];

  /// Calls `visit(i, rank)` for each of this lane's places.
  template <class Visit>
  KINGPOST_INLINE static void each(Visit visit) {
    KINGPOST_UNROLL
    for (int i = 0; i < held; ++i) visit(i, i * warp_width + lane());
  }

  /// The largest `value(i)`.
  template <class Value>
  KINGPOST_INLINE static std::uint32_t most(Value value) {
    std::uint32_t best = 0;
    each([&](int i, int /*rank*/) { best = larger<std::uint32_t>(best, value(i)); });
    return warp_max(best);
  }

  [[nodiscard]] KINGPOST_INLINE std::uint32_t of(int rank) const {
    std::uint32_t offered = at[0];
    each([&](int i, int /*rank*/) { offered = i == rank / warp_width ? at[i] : offered; });
    return from_lane(offered, rank % warp_width);
  }
};

/// The rank with the highest score, and of those the lowest. A score of 0 takes no part.
struct Choice {
  static constexpr int rank_bits = 7;
  /// Lifts a score above all that are loads.
  static constexpr std::uint32_t preferred = 1U << (unit_bits + 1);
  std::uint32_t key;

  template <class Score>
  KINGPOST_INLINE static Choice among(Score score) {
    return {ByRank::most(
        [&](int i) { return score(i) << rank_bits | (127 - (i * warp_width + lane())); })};
  }
  [[nodiscard]] KINGPOST_INLINE std::uint32_t score() const { return key >> rank_bits; }
  [[nodiscard]] KINGPOST_INLINE int rank() const { return 127 - static_cast<int>(key & 127); }
};

enum class Pairing : std::uint8_t {
  /// The lightest rank takes from the heaviest that can fill it. This balances best.
  lightest_first,
  /// The largest expert goes to the fullest rank that can relieve its own. This needs fewer
  /// replicas.
  largest_first
};

class Trial {
 public:
  KINGPOST_INLINE Trial(const Placement& placement, TrialScratch& scratch, std::uint32_t target,
                        std::uint32_t least)
      : placement_(placement), scratch_(scratch), target_(target), least_(least) {}

  /// For a whole warp.
  template <Pairing Rule>
  KINGPOST_INLINE void run(const PlannerScratch& start, const std::uint32_t* loads, int shift) {
    for (int position = lane(); position < placement_.experts; position += warp_width) {
      scratch_.left[position] = loads[placement_.expert_at(position)] >> shift;
    }
    sync_warp();
    std::uint32_t busiest = 0;
    for (int domain = 0; domain < placement_.domains; ++domain) {
      ByRank::each([&](int i, int rank) {
        const bool inside = rank < placement_.ranks &&
                            (placement_.domains == 1 || placement_.domain_of[rank] == domain);
        load_.at[i] = inside ? static_cast<std::uint32_t>(start.tokens[rank] >> shift) : 0;
        largest_.at[i] = inside ? start.largest[rank] : 0;
        free_.at[i] = inside ? placement_.spare_slots : 0;
      });
      while (replicas_ < replica_limit && step<Rule>()) ++replicas_;
      busiest = larger(busiest, ByRank::most([&](int i) { return load_.at[i]; }));
    }
    if (lane() == 0) scratch_.outcome = {busiest, replicas_};
  }

 private:
  /// What the rank in this lane's place `i` can take in one replica, and what it can give.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t room(int i) const {
    return free_.at[i] != 0 && load_.at[i] < target_ ? target_ - load_.at[i] : 0;
  }
  [[nodiscard]] KINGPOST_INLINE std::uint32_t offer(int i) const {
    return load_.at[i] > target_ ? largest_.at[i] >> expert_bits : 0;
  }

  template <Pairing Rule>
  KINGPOST_INLINE bool step() {
    Choice taker = {};
    Choice giver = {};
    std::uint32_t space = 0;
    if constexpr (Rule == Pairing::lightest_first) {
      taker = Choice::among([&](int i) { return room(i); });
      space = taker.score();
      const std::uint32_t wanted = larger(space, 1U);
      giver = Choice::among(
          [&](int i) { return offer(i) >= wanted ? Choice::preferred + load_.at[i] : offer(i); });
    } else {
      giver = Choice::among([&](int i) { return offer(i); });
    }
    const std::uint32_t giver_load = load_.of(giver.rank());
    const std::uint32_t expert = largest_.of(giver.rank());
    const int first = placement_.first_position[giver.rank()];
    const int end = placement_.first_position[giver.rank() + 1];
    if constexpr (Rule == Pairing::largest_first) {
      constexpr std::uint32_t ceiling = 2 * Choice::preferred;
      const std::uint32_t wanted = larger(smaller(giver_load - target_, giver.score()), least_);
      taker = Choice::among([&](int i) { return room(i) >= wanted ? ceiling - room(i) : room(i); });
      space = taker.score() < Choice::preferred ? taker.score() : ceiling - taker.score();
    }
    const std::uint32_t units = smaller(space, expert >> expert_bits);
    if (giver.score() == 0 || units < least_) return false;

    const int position = expert_limit - 1 - static_cast<int>(expert % expert_limit);
    // A rank that is no longer heavy never gives again.
    const std::uint32_t next = giver_load - units > target_ ? take(first, end, position, units) : 0;
    std::uint32_t free = 0;
    ByRank::each([&](int i, int rank) {
      const bool gives = rank == giver.rank();
      const bool takes = rank == taker.rank();
      free = takes ? free_.at[i] : free;
      load_.at[i] += takes ? units : gives ? -units : 0;
      largest_.at[i] = gives ? next : largest_.at[i];
      free_.at[i] -= takes ? 1 : 0;
    });
    if (free != 0) {
      scratch_.shares[replicas_] = {units, static_cast<std::uint16_t>(position),
                                    static_cast<std::uint8_t>(taker.rank()),
                                    static_cast<std::uint8_t>(placement_.spare_slots - free)};
    }
    return true;
  }

  /// Takes from one of a rank's experts, and returns its largest. A position always falls to the
  /// same lane, so the lanes need not meet.
  KINGPOST_INLINE std::uint32_t take(int first, int end, int taken, std::uint32_t units) {
    std::uint32_t largest = 0;
    KINGPOST_NO_UNROLL
    for (int position = first + lane(); position < end; position += warp_width) {
      const std::uint32_t left = scratch_.left[position] - (position == taken ? units : 0);
      scratch_.left[position] = left;
      largest = larger(largest, rank_expert(left, position));
    }
    return warp_max(largest);
  }

  const Placement& placement_;
  TrialScratch& scratch_;
  std::uint32_t target_;
  std::uint32_t least_;
  ByRank load_ = {};
  ByRank largest_ = {};
  ByRank free_ = {};
  int replicas_ = 0;
};

/// Every thread of a block makes one and runs it.
template <class Team>
class BalancePlanner {
 public:
  /// `loads` are by expert, and complete as of the block's last barrier.
  KINGPOST_INLINE BalancePlanner(const Team& block, const Placement& placement, Aim aim,
                                 const std::uint32_t* loads, PlannerScratch& scratch)
      : block_(block), placement_(placement), aim_(aim), loads_(loads), scratch_(scratch) {}

  /// It ends with a barrier. `meanwhile(thread, threads)` runs once on the threads that have no
  /// trial.
  template <class Meanwhile>
  KINGPOST_INLINE void run(Shares& shares, Meanwhile meanwhile) {
    constexpr int round_limit = 6;
    Outcome best = {weigh(), 0};
    const std::uint32_t ideal = ideal_target();
    const std::uint32_t least = ((aim_.min_quota - 1) >> shift_) + 1;
    std::uint32_t missed = ideal;

    const int busy = block_.threads() > trial_count * warp_width ? trial_count * warp_width : 0;
    if (block_.thread() >= busy) meanwhile(block_.thread() - busy, block_.threads() - busy);

    for (int round = 0; placement_.spare_slots != 0 && round < round_limit &&
                        best.busiest > (round == 0 ? ideal : missed + 1 + ideal / 1024);
         ++round) {
      const std::uint32_t low = missed;
      const std::uint32_t gap = best.busiest - low;
      const auto target = [&](int trial) {
        if (round > 0) return low + (gap * (trial + 1) + trial_count) / (trial_count + 1);
        return ideal + (trial < 2 ? 0 : smaller(gap, ideal / (trial == 2 ? 256 : 64)));
      };
      on_warps(block_, trial_count, [&](int index) {
        Trial trial(placement_, scratch_.trials[index], target(index), least);
        if (round == 0 && index == 1) {
          trial.run<Pairing::largest_first>(scratch_, loads_, shift_);
        } else {
          trial.run<Pairing::lightest_first>(scratch_, loads_, shift_);
        }
      });
      block_.sync();
      int winner = -1;
      KINGPOST_UNROLL
      for (int index = 0; index < trial_count; ++index) {
        Outcome outcome = scratch_.trials[index].outcome;
        if (outcome.busiest > target(index)) missed = larger(missed, target(index));
        outcome.busiest = larger(outcome.busiest, ideal);
        if (outcome.busiest < best.busiest ||
            (outcome.busiest == best.busiest && outcome.replicas < best.replicas)) {
          best = outcome;
          winner = index;
        }
      }
      on_threads(block_, winner < 0 ? 0 : best.replicas, [&](int index) {
        Share share = scratch_.trials[winner].shares[index];
        share.quota <<= shift_;
        share.expert = static_cast<std::uint16_t>(placement_.expert_at(share.expert));
        shares.at[index] = share;
      });
      block_.sync();
    }
    if (block_.thread() == 0) shares.count = best.replicas;
    block_.sync();
  }

 private:
  /// Sums the ranks' loads and picks the unit. Returns the busiest rank's units.
  KINGPOST_INLINE std::uint32_t weigh() {
    survey_ranks();
    const auto most_above = [&](int bits) {
      return ByRank::most([&](int i) { return tokens_in_place(i) >> bits; });
    };
    for (std::uint32_t excess = most_above(unit_bits); excess != 0; excess /= 2) ++shift_;
    if (shift_ != 0) {
      block_.sync();
      survey_ranks();
    }
    return most_above(shift_);
  }

  KINGPOST_INLINE void survey_ranks() {
    on_warps(block_, placement_.ranks, [&](int rank) {
      std::uint32_t low = 0;
      std::uint32_t high = 0;
      std::uint32_t largest = 0;
      KINGPOST_NO_UNROLL
      for (int position = placement_.first_position[rank] + lane();
           position < placement_.first_position[rank + 1]; position += warp_width) {
        const std::uint32_t load = loads_[placement_.expert_at(position)];
        low += load & 0xffff;
        high += load >> 16;
        largest = larger(largest, rank_expert(load >> shift_, position));
      }
      const std::uint64_t tokens = (std::uint64_t{warp_sum(high)} << 16) + warp_sum(low);
      largest = warp_max(largest);
      if (lane() != 0) return;
      scratch_.tokens[rank] = tokens;
      scratch_.largest[rank] = largest;
    });
    block_.sync();
  }

  [[nodiscard]] KINGPOST_INLINE std::uint64_t tokens_in_place(int i) const {
    const int rank = i * warp_width + lane();
    return rank < placement_.ranks ? scratch_.tokens[rank] : 0;
  }

  /// The heaviest domain's mean with the tolerance: no target need be lower.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t ideal_target() const {
    std::uint32_t ideal = 0;
    for (int domain = 0; domain < placement_.domains; ++domain) {
      std::uint32_t units = 0;
      std::uint32_t members = 0;
      ByRank::each([&](int i, int rank) {
        if (rank < placement_.ranks &&
            (placement_.domains == 1 || placement_.domain_of[rank] == domain)) {
          units += static_cast<std::uint32_t>(tokens_in_place(i) >> shift_);
          ++members;
        }
      });
      units = warp_sum(units);
      members = warp_sum(members);
      const auto allowed = static_cast<std::uint32_t>(smaller<std::uint64_t>(
          std::uint64_t{units} * aim_.tolerance >> Aim::fraction_bits, 1U << 31));
      ideal = larger(ideal, larger(units + members - 1, allowed) / members);
    }
    return ideal;
  }

  Team block_;
  const Placement& placement_;
  Aim aim_;
  const std::uint32_t* loads_;
  PlannerScratch& scratch_;
  int shift_ = 0;
};

}  // namespace kingpost::detail::mixture
