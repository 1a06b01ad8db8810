// Ranks that disagree about a call get an error that says how, long before the timeout.
#include "support/clock.hpp"
#include "support/errors.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

void expect_mismatch(Rank& rank, const std::function<void()>& action, const Phrases& phrases,
                     const std::function<void(const std::vector<int>&)>& check_ranks) {
  rank.meet();
  const Stopwatch stopwatch;
  if (const auto error = expect_throw<CallMismatch>(finished(rank, action), phrases)) {
    SCOPED_TRACE(error->what());
    check_ranks(error->ranks());
  }
  EXPECT_LT(stopwatch.seconds(), 1 + leeway_seconds);
}

/// Of four ranks, `odd_rank` makes the call `odd` and the others `usual`, as their third.
void expect_odd_one_out(const Backend& backend, int odd_rank, const Call& odd, const Call& usual,
                        Phrases phrases) {
  phrases.emplace_back("communicator \"world\", collective 3 (");
  run(backend, 4, [&](Rank& rank) {
    if (usual.x_place == Place::window) rank.open_window(16 * mebibyte);
    check(rank, {.count = 8});
    check(rank, {.count = 8});
    Trial trial(rank, rank.index() == odd_rank ? odd : usual);
    expect_mismatch(
        rank, [&] { trial.issue(); }, phrases,
        [&](const std::vector<int>& ranks) { EXPECT_EQ(ranks, std::vector{odd_rank}); });
    trial.verify_poisoned();
    expect_failed_for_good(rank);
  });
}

KINGPOST_TEST(Mismatch, Count, on::all | on::hosts) {
  expect_odd_one_out(
      backend, 0, {.count = 1024}, {.count = 2048},
      {"(all_reduce)", "ranks disagree on count: rank 0 passed 1024, ranks 1, 2, 3 passed 2048"});
}

KINGPOST_TEST(Mismatch, NothingAgainstSomething, on::most | on::hosts) {
  expect_odd_one_out(backend, 3, {.count = 0}, {.count = 8},
                     {"count", "rank 3 passed 0", "passed 8"});
}

KINGPOST_TEST(Mismatch, SizesThatPickDifferentModes, on::most) {
  const Call small{.count = 8};
  const Call large{.count = 1'500'000};
  expect_odd_one_out(backend, 1, small, large, {"count", "passed 8", "passed 1500000"});
  expect_odd_one_out(backend, 2, large, small, {"count", "passed 8", "passed 1500000"});
}

KINGPOST_TEST(Mismatch, NoRankWritesPastAShorterWindowBuffer, on::most) {
  const Call call = Call{.operation = Operation::all_gather, .count = 400'000}.in(Place::window);
  Call shorter = call;
  shorter.count = 300'000;
  expect_odd_one_out(backend, 2, shorter, call, {"count"});
}

KINGPOST_TEST(Mismatch, Type, on::most | on::hosts) {
  expect_odd_one_out(backend, 1, {.count = 100, .type = DataType::int32}, {.count = 100},
                     {"type", "int32", "float32"});
}

KINGPOST_TEST(Mismatch, Operator, on::most | on::hosts) {
  expect_odd_one_out(backend, 2, {.count = 100, .op = Op::avg}, {.count = 100},
                     {"disagree on op", "avg", "sum"});
}

KINGPOST_TEST(Mismatch, Collective, on::most | on::hosts) {
  expect_odd_one_out(backend, 3, {.operation = Operation::all_gather, .count = 100}, {.count = 100},
                     {"all_gather", "all_reduce"});
  expect_odd_one_out(backend, 0, {.operation = Operation::barrier}, {.count = 100},
                     {"barrier", "all_reduce"});
}

KINGPOST_TEST(Mismatch, TwoRanksClaimToBeRoot, on::most | on::hosts) {
  expect_odd_one_out(backend, 1, {.operation = Operation::broadcast, .count = 100, .root = 1},
                     {.operation = Operation::broadcast, .count = 100, .root = 0},
                     {"root", "rank 1 passed 1", "passed 0"});
}

KINGPOST_TEST(Mismatch, BlockLimit, on::each_device | on::cpu_host_threads | on::gpu_host_threads) {
  expect_odd_one_out(backend, 2, {.count = 1'000'000, .max_blocks = 1},
                     {.count = 1'000'000, .max_blocks = 2}, {"blocks"});
}

// Rank 3 swaps two counts. That shows in its pair with either of those ranks, and a rank outside
// the pair learns of it by its next call.
KINGPOST_TEST(Mismatch, VariableCountsWithTheSameSum, on::each_device | on::hosts) {
  for (const bool gathers : {true, false}) {
    run(backend, 4, [&](Rank& rank) {
      Call call{.operation = gathers ? Operation::all_gather : Operation::reduce_scatter,
                .counting = gathers ? Counting::host : Counting::device32,
                .counts = {1, 2, 3, 4}};
      if (rank.index() == 3) std::swap(call.counts[0], call.counts[1]);
      Trial trial(rank, call);
      const auto calls = [&] {
        trial.issue();
        rank.comm().barrier(rank.on_stream());
      };
      expect_mismatch(rank, calls, {"count", "rank 3"}, [&](const std::vector<int>& ranks) {
        // Hosts compare whole lists if they have them.
        if (backend.spans_hosts && gathers) {
          EXPECT_EQ(ranks, std::vector{3});
        } else {
          EXPECT_TRUE(ranks == (std::vector{0, 3}) || ranks == (std::vector{1, 3}));
        }
      });
    });
  }
}

KINGPOST_TEST(Mismatch, InAGraph, on::cpu_threads | on::gpu_threads | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    Trial faulty(rank, {.count = rank.index() == 1 ? 10U : 20U});
    const auto replay = rank.capture([&] { faulty.issue(); });
    expect_mismatch(rank, replay, {"count", "rank 1 passed 10"},
                    [](const std::vector<int>& ranks) { EXPECT_EQ(ranks, std::vector{1}); });
    faulty.verify_poisoned();
  });
}

/// Rank 0 sends `sent` elements to rank 1, which has room for 4. The third rank may finish its own
/// part, and then learns of the failure in its next call.
void expect_pair_named(const Backend& backend, std::int64_t sent, Counting counting, bool learn) {
  run(backend, 3, [&](Rank& rank) {
    Call call{.operation = Operation::all_to_all,
              .counting = counting,
              .counts = std::vector<std::int64_t>(9, 4),
              .learn_recv_counts = learn};
    if (rank.index() == 0) call.counts[1] = sent;
    Trial trial(rank, call);
    const auto calls = [&] {
      trial.issue();
      rank.comm().barrier(rank.on_stream());
    };
    expect_mismatch(rank, calls, {"(all_to_all)", "rank 0", "rank 1"},
                    [](const std::vector<int>& ranks) { EXPECT_EQ(ranks, (std::vector{0, 1})); });
    if (rank.index() == 1) trial.verify_poisoned();
  });
}

KINGPOST_TEST(Mismatch, OneSideOfAPair, on::most | on::hosts) {
  expect_pair_named(backend, 0, Counting::host, false);
  expect_pair_named(backend, 8, Counting::device64, false);
  expect_pair_named(backend, 2'000'000, Counting::host, false);
}

KINGPOST_TEST(Mismatch, MoreArrivesThanTheOutputHolds, on::each_device | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    const std::vector<std::int64_t> send_counts{4, 8};
    const Buffer x(rank.memory(), DataType::float32, 12);
    const Buffer out(rank.memory(), DataType::float32, 10);
    const Buffer learned(rank.memory(), DataType::int64, 2);
    const auto calls = [&] {
      rank.comm().all_to_all(x.array(), out.array(),
                             {.send_counts = send_counts, .recv_counts_out = learned.array()},
                             rank.on_stream());
      rank.comm().barrier(rank.on_stream());
    };
    expect_blame<Error>(finished(rank, calls), {1}, {"(all_to_all)"});
    if (rank.index() == 1) out.expect_poison();
  });
}

KINGPOST_TEST(Mismatch, BadCountsOnTheDevice, on::each_device | on::hosts) {
  for (const std::int64_t bad : {std::int64_t{-1}, std::int64_t{5}, std::int64_t{1} << 62}) {
    run(backend, 2, [&](Rank& rank) {
      const Buffer counts(
          rank.memory(), DataType::int64,
          tabulate(DataType::int64, 2, [&](std::size_t i) { return i == 0 ? 4 : bad; }));
      const Buffer x(rank.memory(), DataType::float32, 8);
      const Buffer out(rank.memory(), DataType::float32, 8);
      const auto call = [&] {
        rank.comm().all_gather(x.array(), out.array(), Counts::on_device(counts.array()),
                               rank.on_stream());
      };
      expect_throw<Error>(finished(rank, call), {"(all_gather)", "count"});
      out.expect_poison();
    });
  }
}

KINGPOST_TEST(Mismatch, BadOffsetsOnTheDevice, on::each_device | on::hosts) {
  for (const std::int64_t bad : {-1, 3, 5}) {
    run(backend, 2, [&](Rank& rank) {
      const std::vector<std::int64_t> fours{4, 4};
      const std::int64_t second = rank.index() == 1 ? bad : 4;
      const Buffer offsets(rank.memory(), DataType::int32,
                           tabulate(DataType::int32, 2, [&](std::size_t i) { return i * second; }));
      const Buffer x(rank.memory(), DataType::float32, 8);
      const Buffer out(rank.memory(), DataType::float32, 8);
      const AllToAllCounts counts{.send_counts = fours,
                                  .recv_counts = fours,
                                  .recv_offsets = Counts::on_device(offsets.array())};
      const auto call = [&] {
        rank.comm().all_to_all(x.array(), out.array(), counts, rank.on_stream());
        rank.comm().barrier(rank.on_stream());
      };
      expect_blame<Error>(finished(rank, call), {1}, {"offset"});
      if (rank.index() == 1) out.expect_poison();
    });
  }
}

KINGPOST_TEST(Mismatch, TheEndsOfAMessage, on::most | on::hosts) {
  for (const bool types_differ : {false, true}) {
    run(backend, 2, [&](Rank& rank) {
      const Buffer x(rank.memory(), DataType::float32, 200);
      const Buffer out(rank.memory(), types_differ ? DataType::int32 : DataType::float32,
                       types_differ ? 200 : 100);
      const auto calls = [&] {
        if (rank.index() == 0) rank.comm().send(x.array(), 1, rank.on_stream());
        if (rank.index() == 1) rank.comm().recv(out.array(), 0, rank.on_stream());
        rank.comm().barrier(rank.on_stream());
      };
      expect_mismatch(rank, calls,
                      types_differ ? Phrases{"float32", "int32"} : Phrases{"200", "100"},
                      [](const std::vector<int>& ranks) { EXPECT_EQ(ranks, (std::vector{0, 1})); });
      if (rank.index() == 1) out.expect_poison();
    });
  }
}

}  // namespace
}  // namespace kingpost::test
