// The steps that need no communicator. A GPU's results are held to the CPU's.
#include <algorithm>
#include <numeric>
#include <random>

#include "moe/batch.hpp"
#include "support/errors.hpp"

namespace kingpost::test {
namespace {

using Loads = std::vector<std::int64_t>;
constexpr unsigned devices = on::cpu_threads | on::gpu_threads;

/// The buffers of local steps on a rank's device.
struct Bench {
  Bench(Rank& owner, const moe::Layout& given)
      : rank(owner),
        layout(given),
        quota(rank.memory(), DataType::int32, std::size_t{1} * layout.experts * layout.ranks, 1),
        replicas(rank.memory(), DataType::int32,
                 std::size_t{1} * layout.ranks * layout.spare_slots),
        scratch(rank.memory(), DataType::int32, moe::scratch_count(layout.experts)),
        status(rank.memory(), DataType::int64, moe::status_count) {}

  [[nodiscard]] moe::LocalOptions where() const { return {rank.device(), rank.on_stream().stream}; }
  void check() const {
    const Loads words = download<std::int64_t>(rank, status.array());
    moe::check_status(std::span(words).first<moe::status_count>());
  }

  Planned plan(const Loads& loads, const moe::PlanOptions& options = {}) const {
    const Buffer given(rank.memory(), DataType::int64, bytes_of(loads));
    moe::plan(given.array(), layout, options, quota.array(), replicas.array(), status.array(),
              where());
    check();
    const Planned expected = plan_on_host(loads, layout, options);
    quota.expect(bytes_of(expected.quota), "quota");
    replicas.expect(bytes_of(expected.replicas), "replicas");
    return expected;
  }

  void reroute(const Batch& batch, int source, DataType type) const {
    const Buffer picks(rank.memory(), type, batch.routing(source, type), 1);
    const moe::Routing routing = {picks.array(), batch.tokens(source), batch.top_k};
    const Buffer own(rank.memory(), DataType::int32, layout.experts);
    moe::count(routing, own.array(), scratch.array(), status.array(), where());
    check();
    const Buffer loads(rank.memory(), DataType::int32, bytes_of(batch.loads));
    const Buffer experts(rank.memory(), DataType::int32, batch.picks[source].size());
    const Buffer physical(rank.memory(), DataType::int32, batch.picks[source].size());
    const std::size_t width = std::size_t{1} * layout.ranks * batch.slots;
    const Buffer map(rank.memory(), DataType::uint8,
                     type == DataType::uint8 ? routing.tokens * width : 0, 1);
    moe::reroute(routing, layout, {loads.array(), quota.array(), replicas.array(), source},
                 {experts.array(), physical.array(),
                  type == DataType::uint8 ? std::optional(map.array()) : std::nullopt},
                 scratch.array(), status.array(), where());
    check();
    const auto row = batch.loads.begin() + std::ptrdiff_t{source} * layout.experts;
    own.expect(bytes_of(Numbers(row, row + layout.experts)), "the counts");
    experts.expect(bytes_of(batch.picks[source]), "experts");
    physical.expect(bytes_of(batch.physical[source]), "physical");
    Bytes marks(map.array().count);
    for (std::size_t pick = 0; !marks.empty() && pick < batch.physical[source].size(); ++pick) {
      const int column = batch.physical[source][pick];
      if (column >= 0) marks[pick / batch.top_k * width + column] = std::byte{1};
    }
    map.expect(marks, "the map");
  }

  Rank& rank;
  moe::Layout layout;
  Buffer quota;
  Buffer replicas;
  Buffer scratch;
  Buffer status;
};

Loads lognormal(int experts, double mean, std::mt19937_64& random) {
  std::lognormal_distribution<double> draw(0, 1);
  Loads loads(experts);
  for (std::int64_t& load : loads) load = static_cast<std::int64_t>(draw(random) * mean / 1.65);
  return loads;
}

double mean_of(const Loads& loads, int ranks) {
  return static_cast<double>(std::accumulate(loads.begin(), loads.end(), std::int64_t{0})) / ranks;
}

moe::Layout random_layout(std::mt19937_64& random) {
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  moe::Layout layout = {up_to(random() % 2 == 0 ? 40 : 1024), up_to(random() % 2 == 0 ? 9 : 72),
                        random() % 8 == 0 ? up_to(64) : up_to(4) - 1};
  const bool scattered = random() % 2 == 0;
  for (int i = 0; scattered && i < layout.experts; ++i)
    layout.masters.push_back(up_to(layout.ranks) - 1);
  const int domains = random() % 2 == 0 ? 0 : up_to(5);
  for (int i = 0; domains != 0 && i < layout.ranks; ++i) layout.domains.push_back(-up_to(domains));
  return layout;
}

KINGPOST_TEST(MoePlan, AnyLayoutKeepsTheRules, devices) {
  run(backend, 1, [](Rank& rank) {
    std::mt19937_64 random(rank.next_seed());
    for (int round = 0; round < scaled(400, 60); ++round) {
      rank.note(text("round ", round));
      const moe::Layout layout = random_layout(random);
      Loads loads = lognormal(layout.experts, std::array{0.7, 30.0, 2e4, 4e8}[round % 4], random);
      for (std::int64_t& load : loads) load = std::min<std::int64_t>(load, 0x7fffffff);
      const moe::PlanOptions options = {std::array{1.0, 1.01, 1.3}[round % 3],
                                        std::array{1, 0, 7, 5000, 1}[round % 5]};
      check_plan(Bench(rank, layout).plan(loads, options), loads, layout, options);
    }
  });
}

KINGPOST_TEST(MoePlan, SkewedLoadsEndNearTheMean, devices) {
  run(backend, 1, [](Rank& rank) {
    std::mt19937_64 random(rank.next_seed());
    for (const moe::Layout& layout :
         {moe::Layout{256, 64, 1}, {128, 64, 1}, {256, 32, 2}, {1008, 72, 2}, {128, 8, 1}}) {
      double excess = 0;
      for (int round = 0; round < 20; ++round) {
        const Loads loads =
            lognormal(layout.experts, 65536.0 * layout.ranks / layout.experts, random);
        const std::int64_t busiest = check_plan(Bench(rank, layout).plan(loads), loads, layout);
        excess += (static_cast<double>(busiest) / mean_of(loads, layout.ranks) - 1) / 20;
      }
      EXPECT_LT(excess, layout.ranks > 8 ? 0.002 : 0.015) << layout.ranks << " ranks";
    }
  });
}

KINGPOST_TEST(MoePlan, OneExpertWithAllTokensIsSpreadOverItsDomain, devices) {
  run(backend, 1, [](Rank& rank) {
    moe::Layout layout = {1024, 72, 1};
    Loads loads(layout.experts);
    EXPECT_EQ(check_plan(Bench(rank, layout).plan(loads), loads, layout), 0);
    loads[500] = 7200;
    EXPECT_EQ(check_plan(Bench(rank, layout).plan(loads), loads, layout), 100);
    // Seven replicas of 901 or more leave their master 893.
    const moe::PlanOptions large = {1, 901};
    EXPECT_LE(check_plan(Bench(rank, layout).plan(loads, large), loads, layout, large), 903);
    for (int each = 0; each < layout.ranks; ++each) layout.domains.push_back(each % 9);
    EXPECT_EQ(check_plan(Bench(rank, layout).plan(loads), loads, layout), 900);
  });
}

TEST(MoePlan, ToleranceTradesBalanceForReplicas) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): it must repeat.
  const moe::Layout layout = {256, 64, 2};
  const Loads loads = lognormal(layout.experts, 16384, random);
  std::ptrdiff_t last_unused = -1;
  for (const double tolerance : {1.0, 1.01, 1.1, 1.5, 100.0}) {
    const Planned plan = plan_on_host(loads, layout, {tolerance});
    EXPECT_LE(check_plan(plan, loads, layout), tolerance * mean_of(loads, layout.ranks) + 1);
    EXPECT_GT(std::ranges::count(plan.replicas, -1), last_unused);
    last_unused = std::ranges::count(plan.replicas, -1);
  }
  EXPECT_EQ(last_unused, 128);
}

KINGPOST_TEST(MoePlan, ABadLoadIsNamed, devices) {
  run(backend, 1, [](Rank& rank) {
    const Bench bench(rank, {6, 3, 1});
    expect_throw<std::invalid_argument>([&] { bench.plan({1, 2, -3, 4, -5, 6}); },
                                        {"expert 2 has the load -3", "negative"});
    bench.quota.expect_poison();
    expect_throw<std::invalid_argument>([&] { bench.plan({1, 2, 3, 4, 5, 1L << 31}); },
                                        {"expert 5", "above the limit"});
    bench.plan({9, 9, 0, 0, 0, 0});
  });
}

KINGPOST_TEST(MoeReroute, QuotasAreMetWithLocalTokensFirst, devices) {
  run(backend, 1, [](Rank& rank) {
    std::mt19937_64 random(rank.next_seed());
    for (int round = 0; round < scaled(45, 12); ++round) {
      rank.note(text("round ", round));
      const DataType type =
          std::array{DataType::int32, DataType::int64, DataType::uint8}[round % 3];
      const moe::Layout layout = random_layout(random);
      // The first rank's picks fill several tiles of every block.
      std::vector tokens(layout.ranks, 33);
      tokens.back() = 0;
      tokens.front() = round < 3 ? scaled(17001, 1001) : 1 + static_cast<int>(random() % 700);
      const Batch batch(layout, round < 3 ? 8 : 1 + round % 11, tokens, round % 4, random(), {},
                        type == DataType::uint8);
      const Bench bench(rank, layout);
      bench.plan(batch.totals);
      for (const int source : {0, layout.ranks / 2, layout.ranks - 1})
        bench.reroute(batch, source, type);
    }
  });
}

KINGPOST_TEST(MoeReroute, BadInputIsNamed, devices) {
  run(backend, 1, [](Rank& rank) {
    const Batch good({16, 4, 1}, 2, {3000}, 1, 1, {}, true);
    const Bench bench(rank, good.layout);
    bench.plan(good.totals);
    const auto refused = [&](const Batch& batch, const Phrases& phrases,
                             DataType type = DataType::int64) {
      expect_throw<std::invalid_argument>([&] { bench.reroute(batch, 1, type); }, phrases);
    };
    for (const int index : {16, -2}) {
      Batch batch = good;
      batch.picks[1][5001] = batch.picks[1][5999] = index;
      refused(batch, {text("token 2500 picks expert ", index), "0 to 15"});
    }
    Batch batch = good;
    batch.loads[3] = -1;
    refused(batch, {"expert 3 has the load -1"});
    ++(batch.loads[3] = good.loads[3]);
    refused(batch, {"expert 3 has", "count and plan this batch"});
    batch = good;
    batch.picks[1][0] = batch.picks[1][0] == 15 ? 14 : 15;
    refused(batch, {"count and plan this batch"});
    bench.replicas.write(bytes_of(Numbers{99, -1, -1, -1}));
    refused(good, {"not those of one plan"});

    const Buffer full(rank.memory(), DataType::uint8, Bytes(48, std::byte{1}));
    const Buffer loads(rank.memory(), DataType::int32, 16);
    const auto count = [&] {
      moe::count({full.array(), 3, 2}, loads.array(), bench.scratch.array(), bench.status.array(),
                 bench.where());
      bench.check();
    };
    expect_throw<std::invalid_argument>(count, {"gives token 0 16 experts", "top_k is 2"});
    loads.expect_poison();
  });
}

}  // namespace
}  // namespace kingpost::test
