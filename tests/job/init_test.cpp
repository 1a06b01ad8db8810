// Making a communicator, and failing to.
#include <limits>

#include "support/clock.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

Communicator join(const Seat& seat, const Options& options = {.timeout = usual_timeout}) {
  return init(seat.store(), seat.index(), seat.size(), seat.device(), options);
}

void expect_working(const Seat& seat, Engine& engine, Communicator communicator) {
  Rank rank(seat, engine, std::move(communicator));
  EXPECT_EQ(rank.comm().rank(), seat.index());
  EXPECT_EQ(rank.comm().size(), seat.size());
  for (const std::size_t count : {10, 400'000}) check(rank, {.count = count});
  rank.meet();
}

KINGPOST_TEST(Init, RanksMeetThroughAStoreInAnyOrder, on::most) {
  run_unjoined(backend, 3, [](const Seat& seat, Engine& engine) {
    sleep_seconds(0.02 * (seat.size() - seat.index()));
    expect_working(seat, engine, join(seat));
  });
}

KINGPOST_TEST(Init, SaysWhichPathEachPairTakes, on::cpu | on::gpu_threads | on::hosts) {
  run(backend, 4, [&](Rank& rank) {
    const Communicator& comm = rank.comm();
    const PathKind on_host = backend.gpu ? PathKind::same_gpu : PathKind::shared_memory;
    EXPECT_EQ(comm.paths().size(), 4U);
    for (int peer = 0; peer < 4; ++peer) {
      const bool is_near = comm.hosts()[peer] == comm.hosts()[rank.index()];
      EXPECT_EQ(comm.paths()[peer].kind, is_near ? on_host : PathKind::network) << peer;
    }
  });
}

KINGPOST_TEST(Init, RanksAgreeOnTheSmallestLimits, on::most) {
  run_unjoined(backend, 2, [](const Seat& seat, Engine& engine) {
    const bool first = seat.index() == 0;
    Communicator comm = join(seat, {.timeout = usual_timeout,
                                    .max_blocks = first ? 4 : 8,
                                    .workspace_bytes = (first ? 16 : 4) * mebibyte,
                                    .name = "pipeline"});
    EXPECT_EQ(comm.max_blocks(), 4);
    EXPECT_LE(comm.workspace_bytes(), 4 * mebibyte);
    EXPECT_EQ(comm.name(), "pipeline");
    expect_working(seat, engine, std::move(comm));
  });
}

KINGPOST_TEST(Init, SettingsThatDifferAreAgreedOrRefused, on::cpu_processes) {
  run_unjoined(backend, 2, [](const Seat& seat, Engine& engine) {
    const ScopedVariable mode("KINGPOST_MODE", seat.index() == 0 ? "packet" : "staged");
    std::optional<Communicator> comm;
    try {
      comm = join(seat);
    } catch (const Error& refusal) {
      return expect_phrases(refusal.what(), {"KINGPOST_"});
    }
    expect_working(seat, engine, std::move(*comm));
  });
}

KINGPOST_TEST(Init, AProcessCanJoinTwice, on::cpu_processes) {
  run(backend, 3, [](Rank& rank) {
    Communicator second = init(rank.device(), {.timeout = usual_timeout});
    check(rank, second, {.count = 100});
    check(rank, {.count = 100});
    rank.meet();
  });
}

KINGPOST_TEST(Init, NamesARankThatNeverComes, on::cpu_threads | on::cpu_processes) {
  for (const int absent : {0, 2}) {
    run_unjoined(backend, 3, [&](const Seat& seat, Engine& /*engine*/) {
      if (seat.index() == absent) seat.die();
      const Options options = impatient(backend, 3).options;
      const Stopwatch stopwatch;
      expect_blame<Error>([&] { join(seat, options); }, {absent}, {text("rank ", absent)});
      EXPECT_LT(stopwatch.seconds(), 2 * options.timeout.count() + leeway_seconds);
    });
  }
}

// Rank 1 is killed while it waits for rank 2, which comes only afterwards.
KINGPOST_TEST(Init, ARankIsKilledDuringSetUp, on::cpu_processes) {
  run_unjoined(backend, 3, [](const Seat& seat, Engine& /*engine*/) {
    const Stopwatch stopwatch;
    Options options{.timeout = usual_timeout};
    if (seat.index() == 1) {
      options.interrupted = [&] {
        if (stopwatch.seconds() > leeway_seconds / 2) seat.die();
        return false;
      };
    }
    if (seat.index() == 2) sleep_seconds(leeway_seconds);
    expect_blame<PeerLost>([&] { join(seat, options); }, {1}, {"rank 1"});
    EXPECT_LT(stopwatch.seconds(), 1 + 2 * leeway_seconds);
  });
}

KINGPOST_TEST(Init, RefusesARankThatExpectsAnotherSize, on::cpu_processes) {
  run_unjoined(backend, 2, [&](const Seat& seat, Engine& /*engine*/) {
    const bool odd = seat.index() == 1;
    const Options options = impatient(backend, 2).options;
    expect_throw<Error>(
        [&] { init(seat.store(), seat.index(), odd ? 3 : 2, seat.device(), options); },
        odd ? Phrases{"3 ranks", "expects 2"} : Phrases{"rank 1"});
  });
}

KINGPOST_TEST(Init, CanBeInterrupted, on::cpu_threads) {
  run_unjoined(backend, 2, [](const Seat& seat, Engine& /*engine*/) {
    if (seat.index() == 0) return;
    const Stopwatch stopwatch;
    const Options options{.timeout = usual_timeout,
                          .interrupted = [&] { return stopwatch.seconds() > 0.05; }};
    expect_throw<Error>([&] { join(seat, options); }, {"interrupt"});
    EXPECT_LT(stopwatch.seconds(), 0.5 + leeway_seconds);
  });
}

KINGPOST_TEST(Init, NamesAPairWhoseWritesNeverArrive, on::cpu_threads | on::gpu_threads) {
  const auto set_up = [&] {
    detail::local_with_hooks(3, backend.device(0), impatient(backend, 3).options,
                             {.dropped_writes = {{0, 1}}});
  };
  expect_blame<Error>(set_up, {0, 1}, {"rank 0", "rank 1"});
}

KINGPOST_TEST(Init, APairWithoutPeerAccessLeavesTheOthersOnTheGpu, on::gpu_threads) {
  run(backend, {.ranks = 4, .hooks = detail::TestHooks{.without_peer_access = {{1, 2}}}},
      [](Rank& rank) {
        const PeerPath& path = rank.comm().paths().at(3 - rank.index());
        EXPECT_EQ(path.kind, rank.index() % 3 == 0 ? PathKind::same_gpu : PathKind::host_memory)
            << path.reason;
        for (const Operation operation : collectives) {
          for (const std::size_t count : {100, 500'000})
            check(rank, {.operation = operation, .count = count});
        }
      });
}

TEST(Init, RefusesBadOptions) {
  const auto refuse = [](const std::string& name, int size, const Options& options) {
    SCOPED_TRACE(name);
    expect_throw<std::invalid_argument>([&] { local(size, Device::cpu(), options); }, {name});
  };
  refuse("72", 0, {});
  refuse("72", -1, {});
  refuse("72", max_ranks + 1, {});
  refuse("timeout", 2, {.timeout = Seconds(0)});
  refuse("timeout", 2, {.timeout = Seconds(-1)});
  refuse("timeout", 2, {.timeout = Seconds(std::numeric_limits<double>::quiet_NaN())});
  refuse("max_blocks", 2, {.max_blocks = 0});

  Board store(2);
  for (const int rank : {-1, 2}) {
    expect_throw<std::invalid_argument>([&] { init(store, rank, 2, Device::cpu()); }, {"rank"});
  }
}

TEST(Init, RefusesBadSettings) {
  for (const char* name : {"KINGPOST_MODE", "KINGPOST_ATOM", "KINGPOST_HOPS", "KINGPOST_DIRECTION",
                           "KINGPOST_DEPENDENT_LAUNCH", "KINGPOST_MEMORY"}) {
    const ScopedVariable setting(name, "sideways");
    expect_throw<std::invalid_argument>([] { local(2, Device::cpu()); }, {name, "sideways"});
  }
}

TEST(Init, RefusesABadRankFromTheLauncher) {
  const ScopedVariable job("KINGPOST_JOB", "test-bad-rank");
  const ScopedVariable size("KINGPOST_SIZE", "2");
  for (const char* value : {"2", "-1", "one", "1x"}) {
    const ScopedVariable rank("KINGPOST_RANK", value);
    expect_throw<std::invalid_argument>([] { init(Device::cpu(), {.timeout = Seconds(1)}); },
                                        {value});
  }
}

TEST(Init, RefusesAGpuThatIsNotThere) {
  const Device missing = Device::cuda(gpu_count());
  expect_throw<std::exception>([&] { local(2, missing); }, {missing.to_string()});
  expect_throw<std::invalid_argument>([] { local(std::vector{Device::cpu(), Device::cuda(0)}); });
}

TEST(Device, ParsesAndPrints) {
  EXPECT_EQ(Device::parse("cpu"), Device::cpu());
  EXPECT_EQ(Device::parse("cuda"), Device::cuda(0));
  EXPECT_EQ(Device::parse("cuda:12").index(), 12);
  EXPECT_EQ(Device::cuda(3).to_string(), "cuda:3");
  EXPECT_EQ(Device::cpu().to_string(), "cpu");
  for (const char* bad : {"", "gpu", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999", "cpu0"}) {
    SCOPED_TRACE(bad);
    expect_throw<std::invalid_argument>([&] { Device::parse(bad); });
  }
  expect_throw<std::invalid_argument>([] { Device::cuda(-1); });
}

}  // namespace
}  // namespace kingpost::test
