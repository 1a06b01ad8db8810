// Which path set-up picks between GPUs, and what it says about it.
#include <unistd.h>

#include "communicator/state.hpp"
#include "simulated_cuda/address_space.hpp"
#include "simulated_cuda/machine.hpp"
#include "status/report.hpp"
#include "support/clock.hpp"
#include "support/errors.hpp"
#include "support/messages.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

using simulated::Link;
using simulated::ScopedMachine;

constexpr unsigned on_gpus = on::gpu_each_thread | on::gpu_each_process;

void expect_path(Rank& rank, int peer, PathKind kind, const Phrases& phrases) {
  const PeerPath& path = rank.comm().paths().at(peer);
  EXPECT_STREQ(name_of(path.kind), name_of(kind)) << path.reason;
  expect_phrases(path.reason, phrases);
}

/// Calls of every mode give right results, by the plans of that table.
void expect_working(Rank& rank, const std::string& table) {
  EXPECT_EQ(detail::CommunicatorState::Use(rank.comm())->local().table().name, table);
  rank.open_window(4 * mebibyte);
  for (const std::size_t count : {10, 200'000}) check(rank, {.count = count});
  rank.force("mode=direct");
  check(rank, Call{.count = 200'000}.in(Place::window));
  EXPECT_EQ(detail::last_modes(rank.comm()), table == "host-memory" ? "staged" : "direct");
}

/// Of four ranks, 1 and 2 are the reason. The other two keep their workspaces on their GPUs.
void expect_host_memory(const Backend& backend, const Phrases& reason) {
  run(backend, 4, [&](Rank& rank) {
    const bool is_reason = rank.index() == 1 || rank.index() == 2;
    expect_path(rank, 3 - rank.index(), is_reason ? PathKind::host_memory : PathKind::peer_memory,
                is_reason ? reason : Phrases{"NVLink joins"});
    if (rank.index() == 0) expect_path(rank, 2, PathKind::host_memory, {"rank 2 needs it"});
    const detail::Workspace workspace =
        detail::CommunicatorState::Use(rank.comm())->local().workspace();
    EXPECT_EQ(simulated::find_mapping(workspace.at<std::byte>(rank.index(), 0)).value().owner,
              is_reason ? std::nullopt : std::optional(rank.index()));
    expect_working(rank, "host-memory");
    Messages messages(rank);
    for (int from = 0; from < 4; ++from) messages.add(from, 3 - from, 200'000, DataType::bfloat16);
    messages.exchange();
    messages.verify();
  });
}

/// Each process sees its own GPU alone, as cuda:0.
void run_with_hidden_peers(const Backend& backend, bool imports_from_hidden,
                           const std::function<void(Rank&)>& body) {
  launch(backend, 2, 3 * usual_timeout, [&](const Seat& seat) {
    const ScopedMachine machine(
        {.visible = {seat.index()}, .imports_from_hidden = imports_from_hidden});
    Rank rank(seat, engine_for(Device::cuda(0), 0), init(std::nullopt, {.timeout = usual_timeout}));
    body(rank);
    rank.meet();
  });
}

KINGPOST_TEST(SimulatedPaths, NvlinkBetweenAllGpus, on_gpus) {
  run(backend, 2, [](Rank& rank) {
    expect_path(rank, rank.index(), PathKind::same_gpu, {});
    expect_path(rank, 1 - rank.index(), PathKind::peer_memory, {"NVLink joins"});
    expect_working(rank, "nvlink-h200");
  });
}

KINGPOST_TEST(SimulatedPaths, NvlinkPairsOnPcie, on::gpu_each_thread) {
  const ScopedMachine machine(
      {.usual_link = Link::pcie, .links = {{{0, 1}, Link::nvlink}, {{1, 0}, Link::nvlink}}});
  run(backend, 3, [](Rank& rank) {
    if (rank.index() == 0) {
      expect_path(rank, 1, PathKind::peer_memory, {"NVLink joins"});
      expect_path(rank, 2, PathKind::peer_memory, {"without NVLink"});
      expect_phrases(detail::describe_job(getpid(), false),
                     {"\n  0-1 use peer_memory: NVLink joins their GPUs\n  the other pairs use "
                      "peer_memory: their GPUs have peer access, without NVLink\n"});
    }
    expect_working(rank, "pcie");
  });
}

KINGPOST_TEST(SimulatedPaths, APairWithoutPeerAccess, on_gpus) {
  const ScopedMachine machine({.links = {{{2, 1}, Link::none}}});
  expect_host_memory(backend, {"no peer access"});
}

KINGPOST_TEST(SimulatedPaths, ADriverThatCannotMixMemorySendsAllThroughTheHost, on_gpus) {
  const ScopedMachine machine({.links = {{{2, 1}, Link::none}}, .maps_host_memory = false});
  run(backend, 4, [](Rank& rank) {
    if (rank.index() == 0) expect_path(rank, 3, PathKind::host_memory, {"ranks 1 and 2 need it"});
    expect_working(rank, "host-memory");
  });
}

KINGPOST_TEST(SimulatedPaths, ASecondBadPairShowsOnceTheFirstIsOutOfTheWay, on::gpu_each_thread) {
  const ScopedMachine machine({.links = {{{0, 1}, Link::none}, {{2, 3}, Link::loses_writes}}});
  run(backend, 6, [](Rank& rank) {
    if (rank.index() == 2) expect_path(rank, 3, PathKind::host_memory, {"lost"});
    if (rank.index() == 4) expect_path(rank, 5, PathKind::peer_memory, {"NVLink joins"});
    expect_working(rank, "host-memory");
  });
}

KINGPOST_TEST(SimulatedPaths, ASplitThatLeavesThatPairOutUsesPeerMemory, on::gpu_each_thread) {
  const ScopedMachine machine({.links = {{{2, 1}, Link::none}}});
  run(backend, 4, [](Rank& rank) {
    Communicator half = rank.comm().split(rank.index() / 2).value();
    EXPECT_EQ(half.paths()[1 - half.rank()].kind, PathKind::peer_memory);
    rank.meet();
  });
}

KINGPOST_TEST(SimulatedPaths, AnImportThatFails, on_gpus) {
  const ScopedMachine machine({.failing_imports = {{1, 2}}});
  expect_host_memory(backend, {"cannot import a peer's GPU memory: operation not supported"});
}

KINGPOST_TEST(SimulatedPaths, WritesThatAreLost, on_gpus) {
  const ScopedMachine machine({.links = {{{1, 2}, Link::loses_writes}}});
  expect_host_memory(backend, {"writes", "lost", "IOMMU"});
}

KINGPOST_TEST(SimulatedPaths, ReadsThatAreWrong, on_gpus) {
  const ScopedMachine machine({.links = {{{1, 2}, Link::garbles_reads}}});
  expect_host_memory(backend, {"reads", "wrong data", "IOMMU"});
}

// The kernel never ends, so the ranks are processes.
KINGPOST_TEST(SimulatedPaths, AReadThatNeverEndsFailsSetUpInTime, on::gpu_each_process) {
  const ScopedMachine machine({.links = {{{1, 0}, Link::stalls_reads}}});
  run_unjoined(backend, 2, [](const Seat& seat, Engine& /*engine*/) {
    const Stopwatch stopwatch;
    expect_blame<Error>([&] { init(seat.device(), {.timeout = Seconds(3)}); }, {1},
                        {"did not end within 1.5 s", "KINGPOST_MEMORY=host"});
    EXPECT_LT(stopwatch.seconds(), 3);
  });
}

TEST(SimulatedPaths, FallingBackGivesTheLimitsOfHostMemory) {
  const auto limits = [](Link link) {
    const ScopedMachine machine({.multiprocessors = 132, .links = {{{0, 1}, link}}});
    const std::vector<Communicator> ranks = local(std::array{Device::cuda(0), Device::cuda(1)});
    return std::pair(ranks[0].max_blocks(), ranks[0].workspace_bytes());
  };
  EXPECT_EQ(limits(Link::loses_writes), limits(Link::none));
}

KINGPOST_TEST(SimulatedPaths, HiddenPeersThatTheDriverMaps, on::gpu_each_process) {
  run_with_hidden_peers(backend, true, [](Rank& rank) {
    expect_path(rank, 1 - rank.index(), PathKind::peer_memory, {"hidden"});
    expect_working(rank, "pcie");
  });
}

KINGPOST_TEST(SimulatedPaths, HiddenPeersThatItDoesNot, on::gpu_each_process) {
  run_with_hidden_peers(backend, false, [](Rank& rank) {
    expect_path(rank, 1 - rank.index(), PathKind::host_memory,
                {"hidden", "invalid device ordinal", "let every rank see"});
    expect_working(rank, "host-memory");
  });
}

KINGPOST_TEST(SimulatedPaths, ProcessesThatNumberTheGpusDifferently, on::gpu_each_process) {
  launch(backend, 3, 3 * usual_timeout, [](const Seat& seat) {
    const int own = seat.index();
    const ScopedMachine machine({.visible = {own, (own + 1) % 3, (own + 2) % 3},
                                 .links = {{{1, 2}, Link::pcie}, {{2, 1}, Link::pcie}}});
    Rank rank(seat, engine_for(Device::cuda(0), 0),
              init(Device::cuda(0), {.timeout = usual_timeout}));
    if (own != 0) expect_path(rank, 0, PathKind::peer_memory, {"NVLink joins"});
    if (own != 0) expect_path(rank, 3 - own, PathKind::peer_memory, {"without NVLink"});
    expect_working(rank, "pcie");
    rank.meet();
  });
}

KINGPOST_TEST(SimulatedPaths, ADriverThatExportsNothing, on::gpu_each_thread) {
  const ScopedMachine machine({.exports_memory = false});
  run(backend, 2, [](Rank& rank) {
    expect_path(rank, 1 - rank.index(), PathKind::host_memory, {"cannot export"});
    expect_working(rank, "host-memory");
  });
}

KINGPOST_TEST(SimulatedPaths, HostMemoryOnRequest, on::gpu_host_memory) {
  run(backend, 2, [](Rank& rank) {
    expect_path(rank, 1 - rank.index(), PathKind::host_memory, {"KINGPOST_MEMORY"});
    expect_working(rank, "host-memory");
  });
}

}  // namespace
}  // namespace kingpost::test
