// Packing on slow links: through host memory, and between hosts. No bit of a result may change.
#include <random>

#include "support/environment.hpp"
#include "support/messages.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

constexpr unsigned slow_links = on::gpu_host_memory | on::cpu_host_threads | on::gpu_host_threads;
constexpr std::array packed_types = {DataType::bfloat16, DataType::float32};

/// Some whole pieces and tiles, and a rest.
std::size_t long_count(const Backend& backend, DataType type) {
  return (backend.host_memory ? 700'000 : 330'000) / size_of(type) + 3;
}

KINGPOST_TEST(Packing, KeepsTheBitsOfEveryCollective, slow_links) {
  const ScopedVariable always("KINGPOST_PACK", "1");
  run(backend, scaled(4, 3), [](Rank& rank) {
    for (const DataType type : packed_types) {
      for (const Operation operation : collectives) {
        const Call call = {.operation = operation,
                           .count = long_count(rank.backend(), type),
                           .type = type,
                           .root = 1};
        Call shifted = call;
        shifted.x_shift = 1;
        shifted.out_shift = 3;
        shifted.op = call.reduces() ? Op::max : Op::sum;
        Call in_place = call;
        in_place.in_place = true;
        for (const Call& each : {call, shifted, in_place}) check(rank, each);
      }
    }
  });
}

KINGPOST_TEST(Packing, ServesEveryRouteAndSize, on::gpu_host_memory) {
  run(backend, 3, [](Rank& rank) {
    for (const char* const plan :
         {"direction=push,hops=1", "direction=push,hops=2,teams=4",
          "direction=pull,hops=1,chunk_bytes=4096", "direction=pull,hops=2,threads=256"}) {
      rank.force(text("pack=1,mode=staged,", plan));
      for (const DataType type : packed_types) {
        for (const std::size_t count : {1, 1024, 70'001, 400'000}) {
          check(rank, {.count = count, .type = type, .op = Op::avg});
          check(rank, {.operation = Operation::broadcast, .count = count, .type = type, .root = 2});
        }
      }
    }
  });
}

KINGPOST_TEST(Packing, ServesVariableCounts, slow_links) {
  const ScopedVariable always("KINGPOST_PACK", "1");
  run(backend, 3, [](Rank& rank) {
    for (const Operation operation : variable_collectives) {
      for (const Counting counting : {Counting::host, Counting::device64}) {
        check(rank, {.operation = operation,
                     .type = DataType::bfloat16,
                     .counting = counting,
                     .counts = random_counts(operation, 3, 300'000, rank.next_seed())});
      }
    }
  });
}

KINGPOST_TEST(Packing, ServesMessagesAmongOthers, slow_links) {
  const ScopedVariable always("KINGPOST_PACK", "1");
  run(backend, 4, [](Rank& rank) {
    for (int round = 0; round < 2; ++round) {
      Messages messages(rank);
      for (int from = 0; from < 4; ++from) {
        for (const int to : {from ^ 1, from ^ 2}) {
          for (const DataType type : {DataType::bfloat16, DataType::int32, DataType::float32}) {
            messages.add(from, to, 2 * long_count(rank.backend(), type), type);
            messages.add(from, to, 100, type);
          }
        }
      }
      messages.exchange();
      messages.verify();
    }
  });
}

/// What rank 0 puts on the network to send these to rank 1, over their size.
double share_sent(Rank& rank, DataType type, const Bytes& contents) {
  const Buffer x(rank.memory(), type, rank.index() == 0 ? contents : Bytes(contents.size()));
  const std::uint64_t before = rank.comm().stats().network_bytes;
  rank.comm().broadcast(x.array(), 0, rank.on_stream());
  rank.finish();
  x.expect(contents, "x");
  return static_cast<double>(rank.comm().stats().network_bytes - before) /
         static_cast<double>(contents.size());
}

KINGPOST_TEST(Packing, ShrinksNormalValuesAndLeavesNoisePlain,
              on::cpu_host_threads | on::gpu_host_threads) {
  // It is a GPU's default.
  const ScopedVariable setting("KINGPOST_PACK", backend.gpu ? "auto" : "1");
  run(backend, 2, [](Rank& rank) {
    constexpr std::size_t count = 1 << 18;
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): both ranks need the same.
    std::normal_distribution<double> normal(0, 0.02);
    const DataType type = DataType::bfloat16;
    const double values = share_sent(rank, type, tabulate(type, count, [&](std::size_t) {
                                       return encode(type, normal(random));
                                     }));
    const double noise = share_sent(
        rank, type, tabulate(type, count, [&](std::size_t) { return random() & 0xffff; }));
    if (rank.index() != 0) return;
    EXPECT_NEAR(values, 0.725, 0.01);
    EXPECT_NEAR(noise, 1, 0.001);
  });
}

}  // namespace
}  // namespace kingpost::test
