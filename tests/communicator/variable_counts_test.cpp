// Collectives whose counts differ from rank to rank, given on the host or on the device.
#include "support/plans.hpp"

namespace kingpost::test {
namespace {

constexpr std::size_t window_bytes = 4 * mebibyte;

KINGPOST_TEST(VariableCounts, MatchTheReference, on::fast | on::hosts) {
  for (const int ranks : {1, 4}) {
    run(backend, ranks, [](Rank& rank) {
      rank.open_window(window_bytes);
      std::vector<Plan> plans = each_route();
      plans.push_back({"", ""});
      for (const Plan& plan : plans) {
        for (const Operation operation : variable_collectives) {
          for (const Counting counting : variable_countings) {
            for (const std::size_t largest : {40, scaled(100'000, 10'000)}) {
              check_with(
                  rank, plan,
                  {.operation = operation,
                   .count = 150,
                   .type = DataType::float16,
                   .counting = counting,
                   .counts = random_counts(operation, rank.size(), largest, rank.next_seed())});
            }
          }
        }
      }
    });
  }
}

KINGPOST_TEST(VariableCounts, InPlace, on::each_device | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    rank.open_window(window_bytes);
    for (const Plan& plan : each_route()) {
      for (const Operation operation : {Operation::all_gather, Operation::reduce_scatter}) {
        for (const Counting counting : variable_countings) {
          check_with(rank, plan,
                     {.operation = operation,
                      .in_place = true,
                      .counting = counting,
                      .counts = {1001, 7, 30'000}});
        }
      }
    }
  });
}

KINGPOST_TEST(VariableCounts, OffsetsAndLearnedCounts, on::fast | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    rank.open_window(window_bytes);
    for (const Plan& plan : each_route()) {
      if (plan.settings.ends_with("hops=2")) continue;
      for (const Counting counting : variable_countings) {
        for (int features = 1; features < 8; ++features) {
          const std::size_t largest = rank.next_seed() % 3 == 0 ? 30 : scaled(90'000, 9'000);
          check_with(rank, plan,
                     {.operation = Operation::all_to_all,
                      .count = 100,
                      .type = DataType::bits16,
                      .counting = counting,
                      .counts = random_counts(Operation::all_to_all, 3, largest, rank.next_seed()),
                      .send_offsets = (features & 1) != 0,
                      .recv_offsets = (features & 2) != 0,
                      .learn_recv_counts = (features & 4) != 0});
        }
      }
    }
  });
}

KINGPOST_TEST(VariableCounts, SomeRanksHaveNothing, on::fast | on::hosts) {
  run(backend, 4, [](Rank& rank) {
    rank.open_window(window_bytes);
    const std::vector<std::int64_t> rank_2_idle{1, 2, 0, 3, 4, 5, 0, 6, 0, 0, 0, 0, 7, 8, 0, 9};
    for (const Plan& plan : each_mode()) {
      for (const Counting counting : variable_countings) {
        const auto check_counts = [&](Operation operation, std::vector<std::int64_t> counts) {
          check_with(rank, plan,
                     {.operation = operation, .counting = counting, .counts = std::move(counts)});
          check(rank, {.count = 9});
        };
        check_counts(Operation::all_gather, {0, 3, 0, 1});
        check_counts(Operation::all_gather, {0, 0, 0, 0});
        check_counts(Operation::reduce_scatter, {0, 3, 0, 1});
        check_counts(Operation::reduce_scatter, {0, 0, 0, 0});
        check_counts(Operation::all_to_all, rank_2_idle);
        check_counts(Operation::all_to_all, std::vector<std::int64_t>(16));
      }
    }
  });
}

KINGPOST_TEST(VariableCounts, PairsOfOneCallUseDifferentModes, on::fast) {
  run(backend, 3, [](Rank& rank) {
    const auto large = static_cast<std::int64_t>(detail::packet_capacity_bytes(rank.comm()) + 5);
    rank.force("mode=packet");
    for (const Counting counting : variable_countings) {
      Call call{.type = DataType::uint8, .counting = counting, .counts = {3, large, 1}};
      for (const Operation operation : {Operation::all_gather, Operation::reduce_scatter}) {
        call.operation = operation;
        check(rank, call);
      }
      call.operation = Operation::all_to_all;
      call.counts = {1, large, 2, 3, 4, large, large, 5, 6};
      for (const bool learn : {false, true}) {
        call.learn_recv_counts = learn;
        check(rank, call);
        EXPECT_EQ(detail::last_modes(rank.comm()), "packet+staged");
      }
    }
  });
}

// On a GPU, host counts take a packet kernel where device counts take the streaming one.
KINGPOST_TEST(VariableCounts, RanksGiveTheirCountsInDifferentPlaces, on::each_device) {
  for (const int ranks : {2, 4, 7}) {
    run(backend, ranks, [](Rank& rank) {
      rank.open_window(window_bytes);
      for (const Place place : {Place::ordinary, Place::window}) {
        for (const Operation operation : variable_collectives) {
          for (const std::size_t largest : {40, scaled(9'000, 900)}) {
            for (const std::int64_t unit : {1, 4}) {
              Call call{.operation = operation,
                        .type = DataType::bfloat16,
                        .counting = rank.index() == 1 ? Counting::device32 : Counting::host,
                        .counts = random_counts(operation, rank.size(), largest, rank.next_seed())};
              for (std::int64_t& count : call.counts) count -= count % unit;
              check(rank, call.in(place));
            }
          }
        }
      }
    });
  }
}

KINGPOST_TEST(VariableCounts, ARankWithOnlyShortPairsLeavesTheOthersDirect, on::each_device) {
  run(backend, 3, [](Rank& rank) {
    rank.open_window(window_bytes);
    const auto large = static_cast<std::int64_t>(mebibyte);
    for (const Counting counting : variable_countings) {
      const Call call{.operation = Operation::all_to_all,
                      .type = DataType::uint8,
                      .counting = counting,
                      .counts = {1, 8, large, 16, 3, 0, 0, 5, 6}};
      check(rank, call.in(Place::window));
      EXPECT_EQ(detail::last_modes(rank.comm()), rank.index() == 1 ? "packet" : "packet+direct");
    }
  });
}

KINGPOST_TEST(VariableCounts, HostCountsAreReadBeforeTheCallReturns, on::each_device | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    constexpr DataType type = DataType::float32;
    std::vector<std::int64_t> counts{2, 5};
    const Buffer x(rank.memory(), type, repeat(type, counts[rank.index()], encode(type, 3)));
    const Buffer out(rank.memory(), type, 7);
    rank.engine().delay(0.01, Lane::first);
    rank.comm().all_gather(x.array(), out.array(), counts, rank.on_stream());
    counts = {0, 0};
    rank.finish();
    out.expect_all(3);
  });
}

}  // namespace
}  // namespace kingpost::test
