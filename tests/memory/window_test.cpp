// Windows, and buffers from other allocators.
#include "support/errors.hpp"
#include "support/plans.hpp"

namespace kingpost::test {
namespace {

void expect_contents(Rank& rank, const Window& window, std::byte value) {
  Bytes got(window.bytes());
  rank.engine().download(got, static_cast<const std::byte*>(window.data()));
  expect_elements(DataType::bits8, got, Bytes(got.size(), value), "the window");
}

void fill_window(Rank& rank, const Window& window, std::byte value) {
  rank.engine().upload(static_cast<std::byte*>(window.data()), Bytes(window.bytes(), value));
}

KINGPOST_TEST(Windows, StartZeroedAlsoAfterAnotherWasDropped, on::fast) {
  run(backend, 2, [](Rank& rank) {
    for (const std::size_t bytes : {100'003, 1, 100'003}) {
      const Window window = rank.comm().window(bytes);
      EXPECT_EQ(window.bytes(), bytes);
      EXPECT_EQ(window.device(), rank.device());
      expect_contents(rank, window, std::byte{0});
      fill_window(rank, window, junk);
    }
  });
}

KINGPOST_TEST(Windows, ACopyOutlivesTheCommunicator, on::most) {
  run(backend, 2, [](Rank& rank) {
    std::optional<Window> original = rank.comm().window(4096);
    const Window copy = *original;
    fill_window(rank, *original, junk);
    original.reset();
    const Window next = rank.comm().window(4096);
    EXPECT_NE(next.data(), copy.data());
    rank.comm().close();
    rank.meet();
    expect_contents(rank, copy, junk);
  });
}

KINGPOST_TEST(Windows, TheLastOf1024WorksAndOneMoreIsRefused, on::cpu_threads) {
  run(backend, 3, [](Rank& rank) {
    std::vector<Window> windows;
    while (windows.size() < 1023) windows.push_back(rank.comm().window(1));
    rank.open_window(mebibyte);
    expect_throw<Error>([&] { (void)rank.comm().window(1); }, {"at most 1024 windows"});
    for (const Window& window : windows) {
      const auto* const table = static_cast<void* const*>(window.peer_table().data);
      EXPECT_EQ(std::vector(table, table + 3), window.peers());
    }
    rank.force("mode=direct");
    check(rank, Call{.count = 10'000}.in(Place::window));
  });
}

KINGPOST_TEST(Windows, TheirTablesLeaveRoomFor72RanksInAMebibyte, on::cpu_threads) {
  const std::vector<Communicator> ranks =
      local(max_ranks, backend.device(0), {.workspace_bytes = mebibyte});
  EXPECT_LE(ranks[0].workspace_bytes(), mebibyte);
}

KINGPOST_TEST(Windows, ViewsMustBeAlignedAndFit, on::cpu_threads) {
  run(backend, 1, [](Rank& rank) {
    const Window window = rank.comm().window(100);
    const std::span<float> tail = window.span<float>(5, 80);
    EXPECT_EQ(static_cast<void*>(tail.data()), static_cast<std::byte*>(window.data()) + 80);
    EXPECT_EQ(window.array(0, DataType::int8, 100).count, 0U);
    const std::size_t huge = std::size_t{1} << 62;
    for (const auto& view : {std::pair<std::size_t, std::size_t>{6, 80},
                             {1, 2},
                             {0, 104},
                             {huge, 0},
                             {2, std::size_t{0} - 4}}) {
      rank.note(text(view.first, " floats at byte ", view.second));
      expect_throw<std::invalid_argument>(
          [&] { (void)window.span<float>(view.first, view.second); });
    }
  });
}

KINGPOST_TEST(Windows, RanksPassDifferentWindowsOrOrdinaryBuffers, on::fast) {
  run(backend, 3, [](Rank& rank) {
    rank.open_window(4 * mebibyte);
    const Window other = rank.comm().window(4 * mebibyte);
    if (rank.index() == 1) {
      rank.memory(Place::window) = Arena(rank.engine(), other.span<std::byte>(other.bytes()));
    }
    const Buffer shifts_offsets(rank.memory(Place::window), DataType::bits8, 1000UL * rank.index());
    for (const Plan& plan : each_route()) {
      if (plan.mode != "direct") continue;
      for (const Operation operation : collectives) {
        const Call call{.operation = operation, .count = scaled(20'000U, 2'000U), .root = 2};
        check_with(rank, plan, call);

        check(rank, call.in(rank.index() == 2 ? Place::ordinary : Place::window));
        Call mixed = call.in(Place::window);
        if (rank.index() == 0) mixed.x_place = Place::ordinary;
        if (rank.index() == 1) mixed.out_place = Place::ordinary;
        check(rank, mixed);
      }
      check(rank, Call{.count = scaled(20'000U, 2'000U)}.in(rank.index() == 0 ? Place::window
                                                                              : Place::ordinary));
      EXPECT_EQ(detail::last_modes(rank.comm()), "staged");
    }
  });
}

KINGPOST_TEST(Windows, AnotherCommunicatorsWindowIsAnOrdinaryBuffer, on::each_device) {
  run(backend, 2, [](Rank& rank) {
    rank.open_window(mebibyte);
    Communicator twin = rank.comm().split(0).value();
    const Window unused = twin.window(mebibyte);
    detail::force_plan(twin, "mode=direct");
    check(rank, twin, Call{.count = scaled(20'000U, 2'000U)}.in(Place::window));
    EXPECT_EQ(detail::last_modes(twin), "staged");
    rank.meet();
  });
}

KINGPOST_TEST(Allocators, StreamOrderedMemoryNeedsNoSetting, on::cpu_threads | on::gpu) {
  run(backend, 2, [](Rank& rank) {
    const std::shared_ptr<std::byte> memory = rank.engine().allocate(16 * mebibyte);
    rank.memory() = Arena(rank.engine(), {memory.get(), 16 * mebibyte});
    rank.meet();
    for (const Operation operation : collectives) {
      for (const std::size_t count : {10, scaled(400'000, 20'000)}) {
        check(rank, {.operation = operation, .count = count});
      }
    }
    rank.meet();
  });
}

}  // namespace
}  // namespace kingpost::test
