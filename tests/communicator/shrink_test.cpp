// Carrying on without the ranks that failed.
#include <thread>

#include "support/clock.hpp"
#include "support/errors.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

/// `smaller` holds exactly `survivors` in their old order, and works.
void expect_survivors(Rank& rank, Communicator& smaller, const std::vector<int>& survivors) {
  EXPECT_EQ(smaller.size(), static_cast<int>(survivors.size()));
  EXPECT_EQ(survivors.at(smaller.rank()), rank.index());
  constexpr DataType type = DataType::float32;
  const Buffer x(rank.memory(), type, repeat(type, 100, encode(type, rank.index() + 1)));
  smaller.all_reduce(x.array(), Op::sum, rank.on_stream());
  smaller.synchronize();
  double sum = 0;
  for (const int survivor : survivors) sum += survivor + 1;
  x.expect_all(sum);
  check(rank, smaller, {.count = scaled(300'000U, 30'000U)});
  expect_throw<Error>([&] { rank.comm().check(); });
}

Communicator shrink(Rank& rank, const std::vector<int>& exclude = {}, bool force = false) {
  rank.note("shrink");
  return rank.comm().shrink(exclude, force);
}

void lose(Rank& rank, int victim) {
  check(rank, {.count = 8});
  rank.meet();
  if (rank.index() == victim) rank.die();
  expect_blame<PeerLost>([&] { check(rank, {.count = 8}); }, {victim});
  rank.meet();
}

KINGPOST_TEST(Shrink, LeavesOutADeadRank, on::fast | on::hosts) {
  run(backend, 4, [](Rank& rank) {
    lose(rank, 2);
    const Stopwatch stopwatch;
    Communicator smaller = shrink(rank);
    EXPECT_LT(stopwatch.seconds(), usual_timeout.count() / 2);
    expect_survivors(rank, smaller, {0, 1, 3});
    rank.meet();
  });
}

KINGPOST_TEST(Shrink, NeedsNeitherRankZeroNorTheOldCommunicator,
              on::most | on::gpu_processes | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    lose(rank, 0);
    Communicator smaller = shrink(rank);
    expect_survivors(rank, smaller, {1, 2});
    rank.meet();
    rank.comm().close();
    const Window window = smaller.window(mebibyte);
    rank.memory() = Arena(rank.engine(), window.span<std::byte>(mebibyte));
    detail::force_plan(smaller, "mode=direct");
    check(rank, smaller, {.count = 50'000});
    rank.meet();
  });
}

KINGPOST_TEST(Shrink, ASecondRankDiesMeanwhile, on::most | on::hosts) {
  for (const int second : {0, 4}) {
    run(backend, 5, [&](Rank& rank) {
      lose(rank, 2);
      if (rank.index() == second) {
        sleep_seconds(0.1);
        rank.die();
      }
      Communicator smaller = shrink(rank);
      expect_survivors(rank, smaller, second == 0 ? std::vector{1, 3, 4} : std::vector{0, 1, 3});
      rank.meet();
    });
  }
}

// Rank 0 is killed at some point of its own `shrink`. It may have got in, and then a second
// `shrink` removes it.
KINGPOST_TEST(Shrink, ARankIsKilledInsideIt, on::cpu_processes) {
  for (int round = 0; round < scaled(12, 4); ++round) {
    run(backend, 4, [&](Rank& rank) {
      lose(rank, 2);
      if (rank.index() == 0) {
        const std::jthread killer([&] {
          sleep_seconds(round * round * 50e-6);
          rank.die();
        });
        const Communicator doomed = shrink(rank);
        sleep_seconds(usual_timeout.count());
      }
      Communicator smaller = shrink(rank);
      if (smaller.size() == 3) smaller = smaller.shrink();
      expect_survivors(rank, smaller, {1, 3});
      rank.meet();
    });
  }
}

KINGPOST_TEST(Shrink, OneCallersExclusionBindsAll, on::most | on::hosts) {
  run(backend, 4, [](Rank& rank) {
    if (rank.index() == 1) {
      expect_throw<Error>([&] { (void)shrink(rank); });
      return;
    }
    Communicator smaller = shrink(rank, rank.index() == 3 ? std::vector{1} : std::vector<int>{});
    expect_survivors(rank, smaller, {0, 2, 3});
  });
}

KINGPOST_TEST(Shrink, ARankThatWakesUpLaterCorruptsNothing, on::most | on::hosts) {
  for (const bool excluded : {true, false}) {
    run(backend, impatient(backend, 4), [&](Rank& rank) {
      rank.open_window(4 * mebibyte);
      rank.force("mode=direct");
      Trial trial(rank, Call{.count = 100'000}.in(Place::window));
      rank.meet();
      if (rank.index() == 2) {
        rank.meet();
        expect_throw<Error>(finished(rank, [&] { trial.issue(); }));
        expect_throw<Error>([&] { (void)shrink(rank); });
        rank.meet();
        return;
      }
      expect_blame<PeerTimeout>(finished(rank, [&] { trial.issue(); }), {2});
      Communicator smaller = shrink(rank, excluded ? std::vector{2} : std::vector<int>{});
      rank.meet();
      expect_survivors(rank, smaller, {0, 1, 3});
      rank.meet();
      trial.verify_poisoned();
    });
  }
}

KINGPOST_TEST(Shrink, AMinorityNeedsForce, on::cpu_threads | on::cpu_processes | on::hosts) {
  run(backend, impatient(backend, 3), [](Rank& rank) {
    if (rank.index() != 1) return;
    expect_throw<Error>([&] { (void)shrink(rank); }, {"force"});
  });
  run(backend, impatient(backend, 3), [](Rank& rank) {
    if (rank.index() != 1) return;
    Communicator alone = shrink(rank, {}, true);
    expect_survivors(rank, alone, {1});
  });
}

KINGPOST_TEST(Shrink, KeepsEveryRankAfterAMismatch, on::most | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    expect_throw<CallMismatch>([&] { check(rank, {.count = rank.index() == 0 ? 4U : 8U}); });
    Communicator same = shrink(rank);
    expect_survivors(rank, same, {0, 1, 2});
    rank.meet();
  });
}

}  // namespace
}  // namespace kingpost::test
