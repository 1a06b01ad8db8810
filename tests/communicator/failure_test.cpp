// Ranks that die, close, abort or are interrupted.
#include <thread>

#include "support/clock.hpp"
#include "support/errors.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

KINGPOST_TEST(Death, IsNoticedWithinASecond, on::all | on::hosts) {
  for (const int victim : {2, 0}) {
    if (victim == 0 && backend.gpu && backend.processes) break;
    run(backend, 4, [&](Rank& rank) {
      check(rank, {.count = 8});
      Trial trial(rank, {.count = victim == 0 ? 8U : 500'000U});
      rank.meet();
      if (rank.index() == victim) {
        sleep_seconds(0.05);
        rank.die();
      }
      const Stopwatch stopwatch;
      expect_blame<PeerLost>(finished(rank, [&] { trial.issue(); }), {victim},
                             {"communicator \"world\"", text("rank ", victim)});
      EXPECT_LT(stopwatch.seconds(), scaled(1.05, 4.0));
      trial.verify_poisoned();
      expect_failed_for_good(rank);
    });
  }
}

KINGPOST_TEST(Death, EndsAReplayAndAReceive, on::most | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    const Buffer buffer(rank.memory(), DataType::float32, 100);
    const auto replay = rank.capture([&] {
      if (rank.index() == 1) return rank.comm().recv(buffer.array(), 2, rank.on_stream());
      rank.comm().all_reduce(buffer.array(), Op::sum, rank.on_stream());
    });
    if (rank.index() == 2) rank.die();
    expect_blame<PeerLost>(finished(rank, replay), {2});
    buffer.expect_poison();
  });
}

KINGPOST_TEST(Death, ARankThatIsDoneMayCloseWhileOthersGoOn, on::most | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    const Buffer message(rank.memory(), DataType::float32, repeat(DataType::float32, 10, 0));
    if (rank.index() == 0) rank.engine().fill(message.span<float>(), 4);
    check(rank, {.operation = Operation::broadcast, .count = 500'000, .root = 2});
    if (rank.index() == 2) rank.comm().close();
    rank.meet();
    if (rank.index() == 2) return;
    if (rank.index() == 0) {
      sleep_seconds(0.2);
      rank.comm().send(message.array(), 1, rank.on_stream());
    } else {
      rank.comm().recv(message.array(), 0, rank.on_stream());
    }
    rank.finish();
    message.expect_all(4);
  });
}

KINGPOST_TEST(Death, OfARankThatIsDoneFailsNoCallOfOthers,
              on::cpu_processes | on::cpu_host_processes) {
  run(backend, 3, [](Rank& rank) {
    const Buffer message(rank.memory(), DataType::float32, repeat(DataType::float32, 10, 0));
    if (rank.index() == 0) rank.engine().fill(message.span<float>(), 4);
    const RemoteWindow remote = rank.comm().expose(rank.comm().window(8));
    check(rank, {.count = 1000});
    if (rank.index() == 2) rank.die();
    sleep_seconds(scaled(1.0, 3.0));
    expect_blame<PeerLost>([&] { rank.comm().check(); }, {2}, {"died"});
    rank.index() == 0 ? rank.comm().send(message.array(), 1) : rank.comm().recv(message.array(), 0);
    message.expect_all(4);
    EXPECT_EQ(remote.fetch_add(1 - rank.index(), 0, 1), 0U);
    rank.meet();
    expect_blame<PeerLost>([&] { rank.comm().barrier(); }, {2}, {"died"});
  });
}

KINGPOST_TEST(Abort, FromAnotherThreadEndsTheCallOnEveryRank, on::fast | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    Trial trial(rank, {.count = 1000});
    rank.meet();
    const Stopwatch stopwatch;
    if (rank.index() != 2) {
      const std::jthread aborter([&] {
        sleep_seconds(0.05);
        if (rank.index() == 1) rank.comm().abort();
      });
      expect_blame<Error>(finished(rank, [&] { trial.issue(); }), {1}, {"abort", "rank 1"});
      EXPECT_LT(stopwatch.seconds(), 0.5 + leeway_seconds);
      trial.verify_poisoned();
    }
    rank.meet();
    expect_failed_for_good(rank);
  });
}

KINGPOST_TEST(Abort, AfterADeathStillNamesTheDeadRank, on::cpu_processes | on::cpu_host_processes) {
  run(backend, 3, [](Rank& rank) {
    check(rank, {.count = 8});
    rank.meet();
    if (rank.index() == 2) rank.die();
    sleep_seconds(scaled(1.0, 3.0));
    if (rank.index() == 1) rank.comm().abort();
    rank.meet();
    expect_blame<PeerLost>([&] { rank.comm().barrier(); }, {2}, {"died"});
  });
}

KINGPOST_TEST(Abort, TheInterruptedCallbackEndsAWait,
              on::most | on::cpu_host_processes | on::gpu_host_threads) {
  static thread_local std::optional<Stopwatch> pressed;
  Job job{.ranks = 3};
  job.options.interrupted = [] { return pressed && pressed->seconds() > 0.05; };
  run(backend, job, [](Rank& rank) {
    check(rank, {.count = 8});
    Trial trial(rank, {.count = 1000});
    rank.meet();
    if (rank.index() == 2) return;
    const Stopwatch stopwatch;
    if (rank.index() == 0) pressed.emplace();
    const auto wait = [&] {
      trial.issue();
      rank.comm().synchronize();
    };
    expect_blame<Error>(wait, {0});
    EXPECT_LT(stopwatch.seconds(), 0.5 + leeway_seconds);
    pressed.reset();
    trial.verify_poisoned();
  });
}

}  // namespace
}  // namespace kingpost::test
