// Seeded random calls, queued in batches so that each overlaps its neighbours on other ranks.
#include <algorithm>
#include <list>
#include <random>

#include "support/plans.hpp"

namespace kingpost::test {
namespace {

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}

  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool one_in(std::size_t chances) { return below(chances) == 0; }
  template <class Range>
  auto pick(const Range& range) {
    return range[below(range.size())];
  }

 private:
  std::mt19937_64 random_;
};

/// `shared` gives the same on every rank, and `own` what ranks may choose for themselves.
Call random_call(Dice& shared, Dice& own, int ranks) {
  Call call{.operation = shared.one_in(20) ? Operation::barrier : shared.pick(collectives)};
  if (call.operation == Operation::barrier) return call;
  call.count = shared.below(std::size_t{2} << shared.below(scaled(16, 13)));
  call.type = shared.pick(reducible_types);
  if (!call.reduces() && shared.one_in(4)) call.type = shared.pick(opaque_types);
  call.op = shared.pick(all_ops);
  call.root = static_cast<int>(shared.below(ranks));
  if (shared.one_in(5)) call.max_blocks = 1 + shared.below(3);
  call = call.in(shared.one_in(2) ? Place::window : Place::ordinary);
  if (own.one_in(30)) call.out_place = Place::ordinary;
  if (shared.one_in(3)) {
    call.x_shift = own.below(17);
    call.out_shift = own.below(17);
  }
  if (std::ranges::count(variable_collectives, call.operation) == 0 || shared.one_in(2)) {
    call.in_place = shared.one_in(3);
    return call;
  }
  call.counting = shared.pick(variable_countings);
  call.counts = random_counts(call.operation, ranks, call.count, shared.below(1'000'000));
  call.send_offsets = shared.one_in(2);
  call.recv_offsets = own.one_in(2);
  call.learn_recv_counts = shared.one_in(3);
  return call;
}

void check_random_calls(Rank& rank, std::uint64_t seed, int batches) {
  rank.open_window(scaled(80, 12) * mebibyte);
  const std::vector<Plan> plans = with_each_atom(rank, each_route());
  // Forcing an atom loads its kernels, which would wait for a rank that is in a call already.
  for (const Plan& plan : plans) rank.force(plan.settings);
  rank.meet();
  Dice shared(seed);
  Dice own(seed * 1000 + rank.index());
  for (int batch = 0; batch < batches; ++batch) {
    std::list<Trial> trials;
    for (std::size_t calls = 1 + shared.below(5); calls > 0; --calls) {
      trials.emplace_back(rank, random_call(shared, own, rank.size()), rank.next_seed());
    }
    for (Trial& trial : trials) {
      const std::string plan = shared.one_in(3) ? "" : shared.pick(plans).settings;
      if (own.one_in(10)) rank.engine().delay(1e-4, Lane::first);
      rank.force(plan);
      trial.issue();
    }
    rank.finish();
    for (const Trial& trial : trials) trial.verify();
  }
}

// With --gtest_shuffle --gtest_repeat=N, each repetition draws other sequences.
KINGPOST_TEST(RandomSequence, MatchesTheReference, on::fast | on::hosts) {
  const bool vary = GTEST_FLAG_GET(shuffle) && !backend.processes;
  const int variation = vary ? testing::UnitTest::GetInstance()->random_seed() : 0;
  for (const int ranks : {2, 3, 8}) {
    run(backend, ranks, [&](Rank& rank) {
      check_random_calls(rank, variation * 100 + ranks, scaled(600, 120) / ranks);
    });
  }
}

}  // namespace
}  // namespace kingpost::test
