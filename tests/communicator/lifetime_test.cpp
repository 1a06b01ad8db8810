// What a communicator records of its calls, and how it moves and closes.
#include <atomic>
#include <thread>

#include "support/clock.hpp"
#include "support/errors.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

KINGPOST_TEST(Records, CountCallsAndTheLargerBuffer, on::most | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    EXPECT_EQ(rank.comm().stats().calls, 0U);
    EXPECT_TRUE(rank.comm().recent_calls().empty());
    check(rank, {.operation = Operation::all_gather, .count = 10, .type = DataType::float16});
    check(rank, {.operation = Operation::reduce_scatter, .count = 100});
    check(rank, {.operation = Operation::barrier});
    EXPECT_EQ(rank.comm().stats().calls, 3U);
    EXPECT_EQ(rank.comm().stats().bytes, 840U);

    std::vector<std::string> records;
    for (const CallRecord& record : rank.comm().recent_calls()) {
      records.push_back(text(record.number, " ", name_of(record.operation), " ", record.bytes));
      EXPECT_FALSE(record.captured);
    }
    EXPECT_EQ(records, (Phrases{"1 all_gather 40", "2 reduce_scatter 800", "3 barrier 0"}));
    EXPECT_EQ(rank.comm().recent_calls().at(0).type, DataType::float16);
  });
}

/// Call n of the test below has n floats.
bool is_consistent(const std::vector<CallRecord>& records) {
  for (std::size_t i = 0; i < records.size(); ++i) {
    if (records[i].number != records[0].number + i) return false;
    if (records[i].bytes != 4 * records[i].number) return false;
  }
  return records.size() <= 64;
}

KINGPOST_TEST(Records, KeepTheLast64AndCanBeReadFromAnotherThread, on::each_device | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    Communicator& comm = rank.comm();
    std::atomic<int> torn_reads = 0;
    {
      const std::jthread reader([&](const std::stop_token& stop) {
        for (; !stop.stop_requested(); sleep_seconds(20e-6)) {
          const std::vector<CallRecord> records = comm.recent_calls();
          const std::uint64_t calls = comm.stats().calls;
          if (!is_consistent(records) || calls > 200) ++torn_reads;
        }
      });
      for (std::size_t count = 1; count <= 200; ++count) check(rank, {.count = count});
    }
    EXPECT_EQ(torn_reads, 0);
    const std::vector<CallRecord> records = comm.recent_calls();
    EXPECT_TRUE(is_consistent(records));
    EXPECT_EQ(records.at(0).number, 137U);
    EXPECT_EQ(records.size(), 64U);
  });
}

KINGPOST_TEST(Lifetime, AMovedCommunicatorCarriesOn, on::each_device | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    Communicator moved = std::move(rank.comm());
    expect_throw<std::exception>([&] { rank.comm().barrier(rank.on_stream()); });
    check(rank, moved, {.count = 100});
    rank.comm() = std::move(moved);
    check(rank, {.count = 100});
  });
}

KINGPOST_TEST(Lifetime, CloseWaitsForCallsButNotForPeers, on::most | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    Trial trial(rank, {.count = 500'000});
    if (rank.index() == 1) sleep_seconds(0.05);
    trial.issue();
    if (rank.index() == 0) rank.comm().close();
    rank.meet();
    rank.comm().close();
    rank.comm().abort();
    trial.verify();
    expect_throw<std::exception>([&] { rank.comm().barrier(rank.on_stream()); }, {"closed"});
    expect_throw<std::exception>([&] { (void)rank.comm().window(100); }, {"closed"});
  });
}

}  // namespace
}  // namespace kingpost::test
