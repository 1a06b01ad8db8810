#include "moe/batch.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

namespace kingpost::test {

Planned plan_on_host(const std::vector<std::int64_t>& loads, const moe::Layout& layout,
                     const moe::PlanOptions& options) {
  const std::size_t ranks = layout.ranks;
  Planned plan = {Numbers(ranks * layout.experts), Numbers(ranks * layout.spare_slots)};
  std::array<std::int64_t, moe::status_count> status = {};
  moe::plan(loads, layout, options, plan.quota, plan.replicas, status);
  return plan;
}

std::int64_t check_plan(const Planned& plan, const std::vector<std::int64_t>& loads,
                        const moe::Layout& layout, const moe::PlanOptions& options) {
  const std::vector<int> masters = layout.master_ranks();
  std::vector<std::int64_t> before(layout.ranks);
  std::vector<std::int64_t> after(layout.ranks);
  std::ptrdiff_t replicas = 0;
  for (int expert = 0; expert < layout.experts; ++expert) {
    std::int64_t sum = 0;
    for (int rank = 0; rank < layout.ranks; ++rank) {
      const std::int32_t quota = plan.quota[expert * layout.ranks + rank];
      sum += quota;
      after[rank] += quota;
      if (quota == 0) continue;
      EXPECT_GT(quota, 0);
      if (rank == masters[expert]) continue;
      ++replicas;
      const auto slots = plan.replicas.begin() + std::ptrdiff_t{rank} * layout.spare_slots;
      EXPECT_EQ(std::count(slots, slots + layout.spare_slots, expert), 1);
      EXPECT_GE(quota, options.min_quota);
      EXPECT_TRUE(layout.domains.empty() ||
                  layout.domains[rank] == layout.domains[masters[expert]]);
    }
    EXPECT_EQ(sum, loads[expert]) << "expert " << expert;
    before[masters[expert]] += loads[expert];
  }
  EXPECT_EQ(std::ssize(plan.replicas) - std::ranges::count(plan.replicas, -1), replicas);
  EXPECT_LE(std::ranges::max(after), std::ranges::max(before));
  return std::ranges::max(after);
}

Batch::Batch(moe::Layout given, int picks_a_token, const std::vector<int>& tokens, double skew,
             std::uint64_t seed, const moe::PlanOptions& options, bool sorted)
    : layout(std::move(given)),
      top_k(picks_a_token),
      slots(layout.slots()),
      picks(layout.ranks),
      loads(static_cast<std::size_t>(layout.ranks) * layout.experts),
      totals(layout.experts) {
  std::vector<double> odds(layout.experts);
  for (int expert = 0; expert < layout.experts; ++expert)
    odds[expert] = std::pow(expert + 1, -skew);
  std::mt19937_64 random(seed);
  std::discrete_distribution<int> draw(odds.begin(), odds.end());
  for (int rank = 0; rank < layout.ranks; ++rank) {
    for (int token = 0; token < tokens[rank % tokens.size()]; ++token) {
      Numbers own;
      for (int k = 0; k < top_k; ++k) {
        const int expert = draw(random);
        own.push_back(random() % 9 == 0 || std::ranges::count(own, expert) != 0 ? -1 : expert);
        if (own.back() < 0) continue;
        ++loads[rank * layout.experts + expert];
        ++totals[expert];
      }
      if (sorted) std::ranges::sort(own, std::less<std::uint32_t>());
      picks[rank].insert(picks[rank].end(), own.begin(), own.end());
    }
  }
  plan = plan_on_host(totals, layout, options);
  seat_picks();
}

int Batch::physical_of(int expert, int rank) const {
  const std::vector<int> masters = layout.master_ranks();
  if (masters[expert] == rank) {
    return rank * slots +
           static_cast<int>(std::count(masters.begin(), masters.begin() + expert, rank));
  }
  int slot = 0;
  while (plan.replicas[rank * layout.spare_slots + slot] != expert) ++slot;
  return (rank + 1) * slots - layout.spare_slots + slot;
}

void Batch::seat_picks() {
  const std::vector<int> masters = layout.master_ranks();
  rows.resize(static_cast<std::size_t>(layout.ranks) * slots);
  Numbers left = plan.quota;
  Numbers instances(left.size(), -1);
  for (const Numbers& own : picks) physical.emplace_back(own.size(), -1);
  const auto seat = [&](int source, std::size_t pick, int holder) {
    const int index = picks[source][pick] * layout.ranks + holder;
    if (physical[source][pick] >= 0 || left[index] == 0) return;
    --left[index];
    if (instances[index] < 0) instances[index] = physical_of(picks[source][pick], holder);
    physical[source][pick] = instances[index];
    rows[instances[index]].push_back({source, pick});
  };
  for (const bool local : {true, false}) {
    for (int source = 0; source < layout.ranks; ++source) {
      for (std::size_t pick = 0; pick < picks[source].size(); ++pick) {
        if (picks[source][pick] < 0) continue;
        const int master = masters[picks[source][pick]];
        for (int holder = 0; !local && holder < layout.ranks; ++holder) {
          if (holder != master) seat(source, pick, holder);
        }
        seat(source, pick, local ? source : master);
      }
    }
  }
  EXPECT_EQ(std::ranges::count(left, 0), std::ssize(left));
}

Bytes Batch::routing(int rank, DataType type) const {
  const Numbers& own = picks[rank];
  if (type == DataType::int32) return bytes_of(own);
  if (type == DataType::int64) return bytes_of(std::vector<std::int64_t>(own.begin(), own.end()));
  Bytes map(tokens(rank) * layout.experts);
  for (std::size_t pick = 0; pick < own.size(); ++pick) {
    if (own[pick] >= 0) map[pick / top_k * layout.experts + own[pick]] = std::byte(1 << pick % 8);
  }
  return map;
}

}  // namespace kingpost::test
