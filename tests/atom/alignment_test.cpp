// Buffers at any element alignment, and up against the edge of their memory.
#include <sys/mman.h>
#include <unistd.h>

#include "support/plans.hpp"

namespace kingpost::test {
namespace {

KINGPOST_TEST(Alignment, InputAndOutputAreMisalignedIndependently, on::each_device) {
  run(backend, 3, [](Rank& rank) {
    rank.open_window(4 * mebibyte);
    for (const Plan& plan : with_each_atom(rank, each_mode())) {
      const std::size_t count = plan.mode == "packet" ? 203 : scaled(20'011, 2'011);
      for (const DataType type :
           {DataType::uint8, DataType::float16, DataType::float32, DataType::int64}) {
        for (const auto& [x_shift, out_shift] : {std::pair{0U, 1U}, {1U, 0U}, {3U, 3U}, {2U, 5U}}) {
          for (const Operation operation : {Operation::all_reduce, Operation::all_to_all}) {
            check_with(rank, plan,
                       {.operation = operation,
                        .count = count,
                        .type = type,
                        .x_shift = x_shift,
                        .out_shift = out_shift});
          }
        }
      }
    }
  });
}

KINGPOST_TEST(Alignment, EachRankIsMisalignedDifferently, on::each_device | on::gpu_host_memory) {
  run(backend, 4, [](Rank& rank) {
    rank.open_window(4 * mebibyte);
    const std::size_t index = rank.index();
    for (const Plan& plan : with_each_atom(rank, each_route())) {
      for (const Operation operation : collectives) {
        check_with(rank, plan,
                   {.operation = operation,
                    .count = scaled(8192U, 512U),
                    .type = DataType::int8,
                    .root = 2,
                    .x_shift = index * index,
                    .out_shift = index * 8 % 17});
      }
    }
  });
}

// Two, four and more sources each have a loop of their own, and so do long packet calls.
KINGPOST_TEST(Alignment, LongCallsOnFewAndManyRanks, on::gpu_threads) {
  for (const int ranks : {2, 4, 7}) {
    run(backend, ranks, [](Rank& rank) {
      rank.open_window(4 * mebibyte);
      for (const Plan& plan : each_route()) {
        for (const auto& [x_shift, out_shift] : {std::pair{1U, 1U}, {6U, 3U}}) {
          for (const Operation operation :
               {Operation::all_reduce, Operation::all_gather, Operation::reduce_scatter}) {
            check_with(rank, plan,
                       {.operation = operation,
                        .count = x_shift == 1 ? 65'536U : 50'003U,
                        .type = DataType::bfloat16,
                        .in_place = x_shift == 1,
                        .x_shift = x_shift,
                        .out_shift = out_shift});
          }
        }
      }
    });
  }
}

KINGPOST_TEST(Alignment, EveryShortLength, on::each_device) {
  run(backend, 3, [](Rank& rank) {
    rank.open_window(mebibyte);
    for (const Plan& plan : with_each_atom(rank, each_mode())) {
      for (std::size_t count = 0; count <= 67; ++count) {
        for (const Operation operation : {Operation::all_reduce, Operation::all_gather}) {
          check_with(rank, plan, {.operation = operation, .count = count, .type = DataType::uint8});
        }
      }
    }
  });
}

KINGPOST_TEST(Alignment, OpaqueTypesOfEveryWidth, on::each_device) {
  run(backend, 3, [](Rank& rank) {
    rank.open_window(4 * mebibyte);
    for (const Plan& plan : each_mode()) {
      for (const Operation operation : collectives) {
        for (const DataType type : opaque_types) {
          const Call call{.operation = operation, .count = 1001, .type = type, .x_shift = 1};
          if (!call.reduces()) check_with(rank, plan, call);
        }
      }
    }
  });
}

// Guard bytes show stray writes. This shows stray reads, by a fault.
KINGPOST_TEST(Alignment, NothingIsReadOutsideTheInput, on::cpu_threads) {
  run(backend, 2, [](Rank& rank) {
    const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    const std::shared_ptr<std::byte> pages = rank.engine().allocate(3 * page_bytes);
    std::byte* const page = pages.get() + page_bytes;
    std::fill_n(page, page_bytes, std::byte{3});
    EXPECT_EQ(mprotect(pages.get(), 3 * page_bytes, PROT_NONE), 0);
    EXPECT_EQ(mprotect(page, page_bytes, PROT_READ), 0);

    for (const Plan& plan : with_each_atom(rank, each_route())) {
      if (plan.mode == "direct") continue;
      rank.force(plan.settings);
      for (const std::size_t count : {1, 3, 13, 65, 1001}) {
        for (const std::byte* first : {page, page + page_bytes - count}) {
          const ConstArray x(first, count, DataType::uint8);
          const Buffer sum(rank.memory(), DataType::uint8, count);
          const Buffer gathered(rank.memory(), DataType::uint8, 2 * count);
          rank.comm().all_reduce(x, sum.array());
          rank.comm().all_gather(x, gathered.array());
          sum.expect(Bytes(count, std::byte{6}), "the sum");
          gathered.expect(Bytes(2 * count, std::byte{3}), "the gathered parts");
        }
      }
    }
  });
}

}  // namespace
}  // namespace kingpost::test
