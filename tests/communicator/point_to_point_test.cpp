// send, recv and exchange.
#include <list>

#include "support/messages.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

constexpr std::size_t large_bytes = scaled(20 * mebibyte, 2 * mebibyte) + 3;

KINGPOST_TEST(PointToPoint, MessagesOfAnySizeArriveInOrder, on::all | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    rank.open_window(mebibyte);
    for (const int from : {0, 1}) {
      Messages messages(rank);
      for (const std::size_t count : {1, 0, 4097}) messages.add(from, 1 - from, count);
      messages.add(from, 1 - from, rank.backend().processes ? mebibyte : large_bytes);
      messages.add(from, 1 - from, 33, DataType::bfloat16);
      messages.add(from, 1 - from, 10'000, DataType::float64, Place::window);
      messages.one_by_one();
      messages.verify();
    }
  });
}

KINGPOST_TEST(PointToPoint, ManySmallMessagesWaitForASlowReceiver, on::fast | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    Messages messages(rank);
    for (int index = 0; index < 300; ++index) messages.add(1 + index % 2, 0, index % 50);
    if (rank.index() == 0) rank.engine().delay(0.01, Lane::first);
    messages.one_by_one();
    messages.verify();
  });
}

KINGPOST_TEST(PointToPoint, ARingExchangesMoreThanItsBuffersHold, on::fast | on::hosts) {
  run(backend, 3, [](Rank& rank) {
    Messages messages(rank);
    for (int from = 0; from < 3; ++from) messages.add(from, (from + 1) % 3, large_bytes);
    for (const std::string& atom : detail::available_atoms(rank.comm())) {
      rank.force("atom=" + atom);
      messages.exchange();
      messages.verify();
    }
  });
}

KINGPOST_TEST(PointToPoint, EveryPairExchangesAndEachRankWithItself, on::fast | on::hosts) {
  for (const int ranks : {1, 8}) {
    run(backend, ranks, [](Rank& rank) {
      Messages messages(rank);
      for (const std::size_t count : {scaled(200'001, 20'001), 0, 5}) {
        for (int pair = 0; pair < rank.size() * rank.size(); ++pair) {
          messages.add(pair / rank.size(), pair % rank.size(), count * (1 + pair % 3));
        }
      }
      messages.exchange();
      messages.verify();
    });
  }
}

KINGPOST_TEST(PointToPoint, TheLongestAndTheEmptyExchange, on::each_device | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    Messages messages(rank);
    messages.exchange();
    for (int index = 0; index < 1024; ++index) messages.add(index % 2, 1 - index % 2, index);
    messages.exchange();
    messages.verify();
  });
}

KINGPOST_TEST(PointToPoint, AnExchangeMeetsSingleCalls, on::each_device | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    Messages messages(rank);
    for (const std::size_t count : {3'000'000, 10, 70'000}) messages.add(0, 1, count);
    for (const int exchanging : {0, 1}) {
      if (rank.index() == exchanging) {
        messages.exchange();
      } else {
        messages.one_by_one();
      }
      messages.verify();
    }
  });
}

KINGPOST_TEST(PointToPoint, TheEndsMayUseDifferentBlockLimits, on::each_device | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    Messages messages(rank);
    messages.add(0, 1, 3'000'000);
    messages.add(1, 0, 3'000'000);
    rank.comm().exchange(messages.sends, messages.recvs,
                         {.stream = rank.on_stream().stream, .max_blocks = 1 + 2 * rank.index()});
    messages.verify();
  });
}

KINGPOST_TEST(PointToPoint, InterleavesWithCollectives, on::fast | on::hosts) {
  run(backend, 4, [](Rank& rank) {
    for (int round = 0; round < 24; ++round) {
      const std::size_t count = round % 3 == 0 ? scaled(100'000, 5'000) : 50;
      Trial before(rank, {.count = count}, rank.next_seed());
      Trial after(rank, {.operation = Operation::all_to_all, .count = count}, rank.next_seed());
      Messages messages(rank);
      messages.add(round % 4, (round + 1 + round / 4 % 3) % 4, count);
      before.issue();
      messages.one_by_one(round % 2 == 0 ? Lane::first : Lane::second);
      after.issue();
      messages.verify();
      before.verify();
      after.verify();
    }
  });
}

KINGPOST_TEST(PointToPoint, AnExchangeReplaysFromAGraph,
              on::cpu_threads | on::gpu_threads | on::hosts) {
  run(backend, 2, [](Rank& rank) {
    Messages captured(rank);
    for (int index = 0; index < 200; ++index) captured.add(index % 2, 1 - index % 2, index * 50UL);
    const auto replay = rank.capture([&] { captured.exchange(); });
    for (int round = 0; round < 3; ++round) {
      Messages plain(rank);
      for (int index = 0; index < 200; ++index) plain.add(0, 1, 77);
      plain.exchange();
      plain.verify();
      replay();
      captured.verify();
    }
  });
}

}  // namespace
}  // namespace kingpost::test
