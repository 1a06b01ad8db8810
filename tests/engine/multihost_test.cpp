// The plans between hosts, and what they put on the wire.
#include <algorithm>

#include "support/environment.hpp"
#include "support/errors.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

Job on_hosts(const std::string& labels) {
  return {.ranks = static_cast<int>(labels.size()), .hosts = labels};
}

/// What the rank sends to other hosts during `work`.
double bytes_sent(Rank& rank, const std::function<void()>& work) {
  const std::uint64_t before = rank.comm().stats().network_bytes;
  work();
  rank.finish();
  return static_cast<double>(rank.comm().stats().network_bytes - before);
}

KINGPOST_TEST(Hosts, AreNumberedByTheirLowestRanks, on::hosts) {
  run(backend, on_hosts("zazb"), [](Rank& rank) {
    EXPECT_EQ(rank.comm().hosts(), (std::vector{0, 1, 0, 2}));
    std::optional<Communicator> own = rank.comm().split(rank.comm().hosts()[rank.index()]);
    rank.meet();
    EXPECT_EQ(own->hosts(), std::vector(own->size(), 0));
    check(rank, *own, {.count = 1000});
    EXPECT_EQ(own->stats().network_bytes, 0U);
    rank.meet();
  });
}

KINGPOST_TEST(Hosts, EveryTypeAndOperatorAddsInHostOrder, on::hosts) {
  for (const char* const exchange : {"one_shot", "two_shot"}) {
    const ScopedVariable forced("KINGPOST_EXCHANGE", exchange);
    run(backend, on_hosts("abcab"), [](Rank& rank) {
      for (int type = 0; type < static_cast<int>(DataType::bits8); ++type) {
        for (const Op op : {Op::sum, Op::avg, Op::prod, Op::min, Op::max}) {
          for (const Operation operation : reductions) {
            check(rank, {.operation = operation,
                         .count = 301,
                         .type = static_cast<DataType>(type),
                         .op = op,
                         .root = 3});
          }
        }
      }
    });
  }
}

KINGPOST_TEST(Hosts, TheDeviceAddsEveryTypeOfALongCall,
              on::cpu_host_threads | on::gpu_host_threads) {
  // Hosts of one rank send their elements as they are.
  for (const char* const labels : {"abc", "aab"}) {
    Job job = on_hosts(labels);
    // A long call is one that outgrows the scratch.
    if (!backend.gpu) job.options.workspace_bytes = mebibyte;
    run(backend, job, [](Rank& rank) {
      for (int index = 0; index < static_cast<int>(DataType::bits8); ++index) {
        const auto type = static_cast<DataType>(index);
        const std::size_t count = (rank.backend().gpu ? 600'000 : 70'000) / size_of(type) + 1;
        for (const Op op : {Op::sum, Op::avg, Op::prod, Op::min, Op::max}) {
          check(rank, {.operation = reductions[(index + static_cast<int>(op)) % reductions.size()],
                       .count = count,
                       .type = type,
                       .op = op,
                       .root = 2,
                       .x_shift = 1});
        }
      }
    });
  }
}

KINGPOST_TEST(Hosts, OfOneRankSendBfloat16AsItIs, on::hosts) {
  const ScopedVariable plain("KINGPOST_PACK", "0");
  run(backend, on_hosts("abc"), [](Rank& rank) {
    constexpr std::size_t count = 600'000;
    const double sent =
        bytes_sent(rank, [&] { check(rank, {.count = count, .type = DataType::bfloat16}); });
    EXPECT_NEAR(sent / (2 * count), 4.0 / 3, 0.01);
  });
}

KINGPOST_TEST(Hosts, RanksMayDifferInTheirTcpThreads, on::cpu_host_processes) {
  run_unjoined(backend, 3, [](const Seat& seat, Engine& engine) {
    const ScopedVariable threads("KINGPOST_TCP_THREADS", std::array{"3", "0", "1"}[seat.index()]);
    const ScopedVariable host("KINGPOST_HOST_ID", std::array{"a", "b", "c"}[seat.index()]);
    Rank rank(seat, engine, init(Device::cpu(), {.timeout = usual_timeout}));
    for (const Operation operation : collectives) {
      check(rank, {.operation = operation, .count = scaled(2'000'001U, 300'001U), .root = 2});
    }
    rank.meet();
  });
}

KINGPOST_TEST(Hosts, LongCallsStreamThroughASmallWorkspace, on::hosts) {
  for (const char* const labels : {"ab", "aabb", "ababa", "abcc"}) {
    Job job = on_hosts(labels);
    job.options.workspace_bytes = backend.gpu ? 16 * mebibyte : 2 * mebibyte;
    run(backend, job, [](Rank& rank) {
      for (const Operation operation : collectives) {
        for (const bool in_place : {false, true}) {
          check(rank, {.operation = operation,
                       .count = scaled(700'001U, 150'001U),
                       .type = in_place ? DataType::float32 : DataType::bfloat16,
                       .root = 1,
                       .in_place = in_place});
        }
      }
    });
  }
}

KINGPOST_TEST(Hosts, TwoOfTwoAndOfFourRanksReplayEveryCollective,
              on::cpu_host_threads | on::gpu_host_threads) {
  for (const char* const labels : {"aabb", "aaaabbbb"}) {
    run(backend, on_hosts(labels), [](Rank& rank) {
      for (const Operation operation : collectives) {
        const std::size_t count =
            operation == Operation::all_reduce ? scaled(2'500'000U, 600'000U) : 70'001U;
        Trial trial(
            rank, {.operation = operation, .count = count, .type = DataType::bfloat16, .root = 3});
        const auto replay = rank.capture([&] { trial.issue(); });
        for (int round = 0; round < 2; ++round) {
          trial.reload(rank.next_seed());
          replay();
          rank.finish();
          trial.verify();
        }
      }
    });
  }
}

KINGPOST_TEST(Hosts, RingsAndTreesAreExactForIntegers, on::hosts) {
  for (const char* const exchange : {"ring", "tree"}) {
    const ScopedVariable forced("KINGPOST_EXCHANGE", exchange);
    for (const char* const labels : {"ab", "abca", "abcde"}) {
      run(backend, on_hosts(labels), [](Rank& rank) {
        for (const std::size_t count : {0U, 3U, scaled(700'001U, 150'001U)}) {
          Trial trial(
              rank,
              {.count = count, .type = DataType::int32, .op = Op::avg, .in_place = count != 3},
              rank.next_seed());
          trial.issue({.stream = rank.on_stream().stream, .order = Order::any});
          rank.finish();
          trial.verify();
        }
        // Rank order takes neither.
        check(rank, {.count = 5000});
      });
    }
  }
}

KINGPOST_TEST(Hosts, LongCallsSendWithinFivePercentOfTheLowerBound, on::cpu_host_processes) {
  for (const std::string labels : {"aabb", "abc", "abcde"}) {
    run(backend, on_hosts(labels), [&](Rank& rank) {
      constexpr std::size_t count = scaled(2 * mebibyte, mebibyte / 2);
      const double hosts = std::ranges::max(rank.comm().hosts()) + 1;
      // What must leave a host, and this rank's share of that.
      const double whole = 4.0 * count * (hosts - 1) / hosts / (rank.size() / hosts);
      const std::size_t part = count / rank.size();
      for (const auto& [call, bound] :
           {std::pair(Call{.count = count}, 2 * whole),
            {{.operation = Operation::reduce_scatter, .count = part}, whole},
            {{.operation = Operation::all_gather, .count = part}, whole}}) {
        const double sent = bytes_sent(rank, [&, call = call] { check(rank, call); });
        EXPECT_GT(sent, 0.99 * bound) << call.describe();
        EXPECT_LT(sent, 1.05 * bound) << call.describe();
      }
    });
  }
}

KINGPOST_TEST(Hosts, AnyOrderHalvesTheBytesOfBfloat16, on::hosts) {
  const ScopedVariable forced("KINGPOST_EXCHANGE", "one_shot");
  const ScopedVariable plain("KINGPOST_PACK", "0");
  run(backend, on_hosts("aabb"), [](Rank& rank) {
    const auto sum = [&](Order order) {
      const Buffer x(
          rank.memory(), DataType::bfloat16,
          repeat(DataType::bfloat16, 400'000, encode(DataType::bfloat16, rank.index() + 1)));
      const double sent = bytes_sent(rank, [&] {
        rank.comm().all_reduce(x.array(), Op::avg,
                               {.stream = rank.on_stream().stream, .order = order});
      });
      x.expect_all(2.5);
      return sent;
    };
    const double in_order = sum(Order::rank);
    EXPECT_NEAR(sum(Order::any) / in_order, 0.5, 0.01);
  });
}

KINGPOST_TEST(Hosts, TheWireCanTakeTheDevicesBuffersUnstaged, on::cpu_host_threads) {
  const ScopedVariable direct("KINGPOST_GPUDIRECT", "1");
  run(backend, on_hosts("abbc"), [](Rank& rank) {
    for (const Operation operation : collectives) {
      for (const std::size_t count : {0U, 1U, 200'001U})
        check(rank, {.operation = operation, .count = count, .root = 2});
    }
  });
}

KINGPOST_TEST(Hosts, WhatNeedsOneHostSaysSo, on::hosts) {
  run(backend, on_hosts("aab"), [](Rank& rank) {
    expect_throw<std::invalid_argument>([&] { (void)rank.comm().channels(1); },
                                        {"one host", "expose"});
    rank.open_window(8 * mebibyte);
    check(rank, Call{.count = 300'000}.in(Place::window));
    const Window window = rank.comm().window(64);
    expect_throw<Error>([&] { (void)window.peers(); }, {"other hosts", "expose"});
    rank.meet();
  });
}

KINGPOST_TEST(Hosts, CountsMustLieInTheSameKindOfPlaceOnAllRanks, on::hosts) {
  run(backend, on_hosts("aab"), [](Rank& rank) {
    Trial trial(rank, {.operation = Operation::all_gather,
                       .count = 8,
                       .counting = rank.index() == 2 ? Counting::device64 : Counting::host,
                       .counts = {1, 2, 3}});
    expect_blame<CallMismatch>(finished(rank, [&] { trial.issue(); }), {2}, {"where counts lie"});
  });
}

}  // namespace
}  // namespace kingpost::test
