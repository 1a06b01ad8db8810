// Communicators made from another.
#include "support/errors.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

/// The ranks that the members of `group` have in the rank's own communicator.
void expect_members(Rank& rank, Communicator& group, const std::vector<int>& members) {
  EXPECT_EQ(group.size(), static_cast<int>(members.size()));
  EXPECT_EQ(group.device(), rank.device());
  const Buffer own(rank.memory(), DataType::int32, repeat(DataType::int32, 1, rank.index()));
  const Buffer all(rank.memory(), DataType::int32, members.size());
  group.all_gather(own.array(), all.array(), rank.on_stream());
  group.synchronize();
  all.expect(tabulate(DataType::int32, members.size(), [&](std::size_t i) { return members[i]; }),
             "the members");
  EXPECT_EQ(members.at(group.rank()), rank.index());
}

KINGPOST_TEST(Split, OrdersByKeyAndThenByRank, on::fast | on::hosts) {
  run(backend, 6, [](Rank& rank) {
    const int index = rank.index();
    const std::optional<int> color = index == 3 ? std::nullopt : std::optional(index % 2 * 1000);
    std::optional<Communicator> group = rank.comm().split(color, index % 2 == 0 ? -index : 7);
    EXPECT_EQ(group.has_value(), index != 3);
    rank.meet();
    if (group) {
      expect_members(rank, *group, index % 2 == 0 ? std::vector{4, 2, 0} : std::vector{1, 5});
      check(rank, *group, {.count = 300'000});
    }
    check(rank, {.count = 100});
    rank.meet();
  });
}

KINGPOST_TEST(Split, GroupsSplitAgainAndOutliveTheirParent, on::most | on::hosts) {
  run(backend, 4, [](Rank& rank) {
    Communicator pair = rank.comm().split(rank.index() / 2).value();
    Communicator alone = pair.split(pair.rank()).value();
    rank.meet();
    rank.comm().close();
    rank.meet();
    expect_members(rank, pair, rank.index() < 2 ? std::vector{0, 1} : std::vector{2, 3});
    expect_members(rank, alone, {rank.index()});
    rank.meet();
  });
}

KINGPOST_TEST(Split, CommunicatorsProgressIndependently, on::gpu_threads | on::gpu_each_thread) {
  run(backend, 2, [](Rank& rank) {
    Communicator twin = rank.comm().split(0).value();
    Trial on_parent(rank, {.count = 300'000}, 1);
    Trial on_twin(rank, twin, {.count = 300'000}, 2);
    rank.meet();
    (rank.index() == 0 ? on_parent : on_twin).issue(rank.on_stream(Lane::first));
    (rank.index() == 0 ? on_twin : on_parent).issue(rank.on_stream(Lane::second));
    rank.finish();
    twin.synchronize();
    on_parent.verify();
    on_twin.verify();
    rank.meet();
  });
}

KINGPOST_TEST(Split, AGroupFailsAlone, on::most | on::hosts) {
  run(backend, 4, [](Rank& rank) {
    Communicator pair = rank.comm().split(rank.index() / 2).value();
    if (rank.index() == 0) pair.abort();
    rank.meet();
    if (rank.index() < 2) {
      expect_throw<Error>([&] { check(rank, pair, {.count = 10}); });
    } else {
      check(rank, pair, {.count = 10});
    }
    check(rank, {.count = 10});
    rank.meet();
  });
}

}  // namespace
}  // namespace kingpost::test
