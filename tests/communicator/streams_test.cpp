// Graphs and streams. On the CPU a replay repeats the calls and every stream is null, which checks
// the tests themselves on a machine without a GPU.
#include <array>
#include <limits>
#include <list>

#include "support/clock.hpp"
#include "support/environment.hpp"
#include "support/errors.hpp"
#include "support/plans.hpp"
#include "support/tally.hpp"

namespace kingpost::test {
namespace {

constexpr unsigned with_graphs = on::cpu_threads | on::gpu;

void replay_and_verify(Rank& rank, const std::function<void()>& replay,
                       std::initializer_list<Trial*> trials) {
  for (Trial* trial : trials) trial->reload(rank.next_seed());
  replay();
  rank.finish();
  for (const Trial* trial : trials) trial->verify();
}

KINGPOST_TEST(Graphs, ReplaysGiveFreshResults, with_graphs | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    rank.open_window(4 * mebibyte);
    Trial alone(rank, {.count = 100});
    Trial small(rank, {.operation = Operation::all_gather, .count = 33});
    Trial staged(rank, {.operation = Operation::reduce_scatter, .count = scaled(20'000U, 2'000U)});
    Trial direct(rank, Call{.count = scaled(20'000U, 2'000U)}.in(Place::window));
    const auto one_call = rank.capture([&] { alone.issue(); });
    const auto three_calls = rank.capture([&] {
      small.issue();
      rank.force("mode=staged");
      staged.issue();
      rank.force("mode=direct");
      direct.issue();
      rank.force("");
    });
    for (int replay = 0; replay < 100; ++replay) {
      replay_and_verify(rank, one_call, {&alone});
      if (replay % 3 == 0) check(rank, {.count = 50});
      replay_and_verify(rank, three_calls, {&small, &staged, &direct});
    }
  });
}

KINGPOST_TEST(Graphs, EveryCollectiveAndRouteReplays,
              on::cpu_threads | on::gpu_threads | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    rank.open_window(4 * mebibyte);
    for (const Plan& plan : each_route()) {
      rank.force(plan.settings);
      std::list<Trial> trials;
      for (const Operation operation : collectives) {
        trials.emplace_back(rank, Call{.operation = operation, .count = 5000}.in(plan.place()));
      }
      const auto replay = rank.capture([&] {
        for (Trial& trial : trials) trial.issue();
        rank.comm().barrier(rank.on_stream());
      });
      for (int round = 0; round < 3; ++round) {
        for (Trial& trial : trials) trial.reload(rank.next_seed());
        replay();
        rank.finish();
        for (const Trial& trial : trials) trial.verify();
      }
    }
  });
}

KINGPOST_TEST(Graphs, ReplaysFollowEachOtherWithoutAPause,
              with_graphs | on::gpu_processes | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    const std::size_t steps = rank.backend().processes ? 5 : 200;
    const Tally tally(rank, steps);
    const Buffer x(rank.memory(), DataType::float32, 3000);
    const auto replay = rank.capture([&] {
      rank.comm().all_reduce(x.array(), Op::sum, rank.on_stream());
      rank.comm().all_reduce(x.array(), Op::sum, rank.on_stream());
    });
    for (std::size_t step = 0; step < steps; ++step) {
      rank.engine().fill(x.span<float>(), static_cast<float>(step + rank.index()));
      replay();
      tally.expect_all(step, x.span<float>(), static_cast<float>(4 * step + 2));
    }
    tally.verify();
  });
}

KINGPOST_TEST(Graphs, CountsOnTheDeviceChangeBetweenReplays, with_graphs | on::hosts) {
  run(backend, 4, [](Rank& rank) {
    constexpr std::int64_t large = scaled(150'000, 15'000);
    const std::array<std::vector<std::int64_t>, 4> rows{
        {{1, 2, 3, 4}, {0, 0, 10, 0}, {large, 0, 1, large}, {4, 3, 2, 1}}};
    for (const Operation operation : variable_collectives) {
      const auto counts_from = [&](const std::vector<std::int64_t>& row) {
        std::vector<std::int64_t> counts;
        for (int copies = operation == Operation::all_to_all ? 4 : 1; copies > 0; --copies) {
          counts.insert(counts.end(), row.begin(), row.end());
        }
        return counts;
      };
      for (const bool wide : {false, true}) {
        Trial trial(rank, {.operation = operation,
                           .count = 4 * large,
                           .counting = wide ? Counting::device64 : Counting::device32,
                           .counts = counts_from(rows.front()),
                           .learn_recv_counts = wide});
        const auto replay = rank.capture([&] { trial.issue(); });
        for (const auto& row : rows) {
          trial.reload(rank.next_seed(), counts_from(row));
          replay();
          rank.finish();
          trial.verify();
        }
      }
    }
  });
}

KINGPOST_TEST(Graphs, ACapturedCallRunsOnlyWhenReplayedAndCountsOnce,
              on::gpu_threads | on::gpu_host_threads) {
  run(backend, 2, [](Rank& rank) {
    const Buffer x(rank.memory(), DataType::float32, 10);
    const auto replay =
        rank.capture([&] { rank.comm().all_reduce(x.array(), Op::sum, rank.on_stream()); });
    x.expect_junk();
    rank.engine().fill(x.span<float>(), 1);
    for (int round = 0; round < 3; ++round) replay();
    rank.finish();
    x.expect_all(8);
    EXPECT_EQ(rank.comm().stats().calls, 1U);
    EXPECT_TRUE(rank.comm().recent_calls().at(0).captured);
  });
}

KINGPOST_TEST(Graphs, ACallBesideARunningReplayFailsClearly,
              on::gpu_threads | on::gpu_host_threads) {
  run(backend, 2, [](Rank& rank) {
    Trial captured(rank, {.count = 100});
    Trial plain(rank, {.count = 100});
    const auto replay = rank.capture([&] { captured.issue(); });
    if (rank.index() == 1) return;
    replay();
    sleep_seconds(0.02);
    const auto call = [&] { plain.issue(rank.on_stream(Lane::second)); };
    expect_blame<Error>(finished(rank, call), {0}, {"still running"});
    plain.verify_poisoned();
  });
}

KINGPOST_TEST(Streams, CallsOnTwoStreamsRunInTheOrderIssued, with_graphs | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    for (const std::size_t count : {100, 300'000}) {
      for (int round = 0; round < 4; ++round) {
        Trial first(rank, {.count = count}, rank.next_seed());
        Trial second(rank, {.count = count}, rank.next_seed());
        rank.engine().delay(5e-3, (rank.index() + round) % 2 == 0 ? Lane::first : Lane::second);
        first.issue(rank.on_stream(Lane::first));
        second.issue(rank.on_stream(Lane::second));
        rank.finish();
        first.verify();
        second.verify();
      }
    }
  });
}

KINGPOST_TEST(Streams, RanksMayUseTheDefaultStream,
              with_graphs | on::gpu_each_process | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    for (const std::size_t count : {100, 300'000, 7}) {
      Trial trial(rank, {.count = count}, rank.next_seed());
      rank.meet();
      trial.issue({});
      rank.comm().synchronize();
      trial.verify();
    }
  });
}

KINGPOST_TEST(Streams, AConsumerThatStartsEarlySeesOnlyTheResult, with_graphs | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    constexpr std::size_t steps = 6;
    rank.open_window(4 * mebibyte);
    for (const Plan& plan : each_mode()) {
      rank.force(plan.with("dependent_launch=1").settings);
      const Tally tally(rank, steps);
      const Buffer x(rank.memory(plan.place()), DataType::float32, 10'000);
      const Buffer out(rank.memory(plan.place()), DataType::float32, 10'000);
      for (std::size_t step = 0; step < steps; ++step) {
        rank.note(text("step ", step));
        rank.engine().fill(out.span<float>(), std::numeric_limits<float>::quiet_NaN());
        if (static_cast<int>(step % 3) == rank.index()) rank.engine().delay(2e-3, Lane::first);
        rank.engine().fill(x.span<float>(), static_cast<float>(step + rank.index()));
        rank.comm().all_reduce(x.array(), out.array(), Op::sum, rank.on_stream());
        tally.expect_all(step, out.span<float>(), static_cast<float>(3 * step + 3), Start::early);
      }
      tally.verify();
    }
  });
}

// The launch starts one new process. Its two threads then share the GPU, and one of them first
// uses each kernel while the other's is already waiting.
KINGPOST_TEST(Streams, KernelsLoadLazilyInAFreshProcess, on::cpu_processes | on::gpu_processes) {
  const ScopedVariable lazy("CUDA_MODULE_LOADING", "LAZY");
  launch(backend, 1, usual_timeout * 3, [](const Seat& seat) {
    Backend threads = seat.backend();
    threads.processes = false;
    run(threads, 2, [](Rank& rank) {
      Trial waiting(rank, {.count = 10});
      Trial other(rank, {.count = 300'000, .type = DataType::float8_e5m2, .op = Op::max});
      Trial copy(rank, {.operation = Operation::all_to_all, .count = 300'000});
      if (rank.index() == 1) sleep_seconds(0.05);
      for (Trial* trial : {&waiting, &other, &copy}) trial->issue();
      rank.finish();
      for (const Trial* trial : {&waiting, &other, &copy}) trial->verify();
    });
  });
}

}  // namespace
}  // namespace kingpost::test
