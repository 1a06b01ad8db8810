// Every collective with equal counts, under the plans that the library picks.
#include <array>

#include "support/clock.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

KINGPOST_TEST(Collectives, MatchTheReference, on::all | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    EXPECT_EQ(rank.comm().rank(), rank.index());
    EXPECT_EQ(rank.comm().size(), 3);
    EXPECT_EQ(rank.comm().device(), rank.device());
    rank.open_window(4 * mebibyte);
    for (const Operation operation : collectives) {
      const Call small{.operation = operation, .count = 100, .type = DataType::bfloat16, .root = 1};
      const Call large{.operation = operation, .count = scaled(100'003U, 10'003U), .root = 2};
      check(rank, small);
      check(rank, large);
      check(rank, large.in(Place::window));
    }
  });
}

void expect_sum_and_average(Rank& rank, std::size_t count) {
  constexpr DataType type = DataType::float32;
  const double size = rank.size();
  rank.note(text("sum and average of ", count));
  const Buffer x(rank.memory(), type, repeat(type, count, encode(type, rank.index() + 1)), 1);
  const Buffer out(rank.memory(), type, count, 1);
  rank.comm().all_reduce(x.array(), out.array(), Op::sum, rank.on_stream());
  rank.comm().all_reduce(x.array(), Op::avg, rank.on_stream());
  rank.finish();
  out.expect_all(size * (size + 1) / 2);
  x.expect_all((size + 1) / 2);
}

KINGPOST_TEST(Collectives, AwkwardSizes, on::fast | on::hosts) {
  for (const int ranks : {1, 2, 3, 5, 7, 8}) {
    run(backend, ranks, [](Rank& rank) {
      for (const std::size_t count : {1, 7, 33, 1025, scaled(1'048'584, 65'544)}) {
        expect_sum_and_average(rank, count);
        for (const Operation operation : collectives) {
          check(rank, {.operation = operation,
                       .count = count > 1025 ? count / 8 : count,
                       .type = DataType::bfloat16,
                       .root = static_cast<int>(count % rank.size()),
                       .x_shift = 1,
                       .out_shift = 1});
        }
      }
    });
  }
}

KINGPOST_TEST(Collectives, EveryRankCanBeRoot, on::each_device | on::hosts) {
  run(backend, 5, [](Rank& rank) {
    for (const Operation operation :
         {Operation::broadcast, Operation::reduce, Operation::gather, Operation::scatter}) {
      for (int root = 0; root < rank.size(); ++root) {
        for (const std::size_t count : {5, scaled(70'001, 7'001)}) {
          check(rank, {.operation = operation, .count = count, .root = root});
        }
      }
    }
  });
}

KINGPOST_TEST(Collectives, IgnoreTheBuffersOnlyARootUses, on::each_device | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    constexpr DataType type = DataType::float32;
    const bool is_root = rank.index() == 1;
    const Buffer part(rank.memory(), type, repeat(type, 10, encode(type, 2)));
    const Buffer whole(rank.memory(), type, 30);
    const Buffer sum(rank.memory(), type, 10);
    const Buffer back(rank.memory(), type, 10);
    rank.comm().gather(part.array(), whole.array(), 1, rank.on_stream());
    rank.comm().reduce(part.array(), sum.array(), 1, Op::sum, rank.on_stream());
    rank.comm().scatter(is_root ? whole.array() : Array(), back.array(), 1, rank.on_stream());
    rank.finish();
    back.expect_all(2);
    if (is_root) {
      whole.expect_all(2);
      sum.expect_all(6);
    } else {
      whole.expect_junk();
      sum.expect_junk();
    }
  });
}

KINGPOST_TEST(Collectives, NothingToSend, on::fast | on::hosts) {
  run(backend, 4, [](Rank& rank) {
    Communicator& comm = rank.comm();
    const CallOptions options = rank.on_stream();
    const Array none(nullptr, 0, DataType::float32);
    const std::array<std::function<void()>, 8> empty_calls{
        [&] { comm.all_reduce(none, none, Op::sum, options); },
        [&] { comm.all_gather(none, none, options); },
        [&] { comm.reduce_scatter(none, none, Op::max, options); },
        [&] { comm.all_to_all(none, none, options); },
        [&] { comm.broadcast(none, 1, options); },
        [&] { comm.reduce(none, none, 2, Op::avg, options); },
        [&] { comm.gather(none, none, 3, options); },
        [&] { comm.scatter(none, none, 0, options); }};
    for (const auto& empty_call : empty_calls) {
      empty_call();
      check(rank, {.count = 9});
    }
  });
}

KINGPOST_TEST(Collectives, ACallCanLowerTheBlockLimit, on::each_device | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    for (const Operation operation : collectives) {
      for (const int blocks : {1, 3, 2}) {
        check(rank,
              {.operation = operation, .count = scaled(150'001U, 15'001U), .max_blocks = blocks});
      }
    }
  });
}

KINGPOST_TEST(Collectives, AnyOrderIsExactForIntegers, on::each_device | on::hosts) {
  run(backend, 4, [](Rank& rank) {
    for (const Operation operation : reductions) {
      Trial trial(rank, {.operation = operation, .count = 70'001, .type = DataType::int32});
      trial.issue({.stream = rank.on_stream().stream, .order = Order::any});
      rank.finish();
      trial.verify();
    }
  });
}

KINGPOST_TEST(Collectives, BarrierWaitsForTheLastRank, on::fast | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    for (int late = 0; late < rank.size(); ++late) {
      const std::string key = text("arrived-", late);
      if (rank.index() == late) {
        sleep_seconds(0.03);
        rank.store().set(key, "yes");
      }
      rank.comm().barrier(rank.on_stream());
      rank.comm().synchronize();
      EXPECT_TRUE(rank.store().get(key).has_value()) << "left before rank " << late << " came";
    }
  });
}

KINGPOST_TEST(Collectives, SeventyTwoRanks, on::cpu_threads | on::cpu_processes) {
  Job job{.ranks = max_ranks, .options = {.timeout = Seconds(120)}};
  if (sanitized) job.options.workspace_bytes = mebibyte;
  run(backend, job, [](Rank& rank) {
    rank.open_window(scaled(4 * mebibyte, 64 * kibibyte));
    for (const Operation operation : collectives) {
      check(rank, {.operation = operation, .count = 5, .type = DataType::bfloat16, .root = 71});
    }
    for (const Place place : {Place::ordinary, Place::window}) {
      rank.force(place == Place::window ? "mode=direct" : "mode=staged");
      check(rank, Call{.count = scaled(200'003U, 5'003U), .type = DataType::int32}.in(place));
      check(rank, Call{.operation = Operation::all_to_all,
                       .counting = Counting::host,
                       .counts = random_counts(Operation::all_to_all, max_ranks, 100, 1)}
                      .in(place));
    }
  });
}

}  // namespace
}  // namespace kingpost::test
