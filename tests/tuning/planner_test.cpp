// Which calls are packed. A result cannot tell, since its bits are the same.
#include "tuning/planner.hpp"

#include <gtest/gtest.h>

#include "kingpost/protocol/staging_plan.hpp"
#include "tuning/built_in.hpp"
#include "tuning/layout.hpp"

namespace kingpost::detail {
namespace {

constexpr std::size_t mib = 1 << 20;

struct Question {
  Collective collective = collectives::all_reduce;
  DataType type = DataType::bfloat16;
  std::size_t bytes = 8 * mib;
  Topology topology = Topology::host_memory;
  bool nvlink = false;
  std::optional<bool> setting = std::nullopt;
  int ranks = 4;
  std::size_t workspace_bytes = 32 * mib;
};

bool packs(const Question& asked) {
  Machine machine = {asked.topology, block_limit, team_limit, 2 * mib, {asked.nvlink, 9}};
  machine.table = &built_in_table_for(machine);
  const Workspace workspace = lay_out(machine, asked.ranks, 16, asked.workspace_bytes);
  const Array buffer(nullptr, asked.bytes / size_of(asked.type), asked.type);
  CollectiveWork work;
  describe_call({asked.collective, buffer, buffer}, 0, asked.ranks, 16, work);
  work.may_pack = true;
  Settings settings;
  settings.pack = asked.setting;
  Planner(machine, workspace, settings, {AtomKind::registers}).plan(asked.collective, work);

  const Plan& plan = work.call.plan;
  const StagingCells cells(work.call, asked.ranks);
  const std::size_t teams = static_cast<std::size_t>(work.launch.blocks) << plan.team_shift;
  EXPECT_LE(teams * 2 * (cells.first_hop + cells.relay) * plan.cell_bytes(),
            staging_bytes(workspace));
  return plan.packs;
}

TEST(Packing, IsForLongCallsOfFloatsOnPcie) {
  EXPECT_TRUE(packs({}));
  EXPECT_TRUE(packs({.topology = Topology::peer_gpus}));
  EXPECT_TRUE(packs({.collective = collectives::all_to_all, .type = DataType::float32}));
  EXPECT_FALSE(packs({.type = DataType::float32}));
  EXPECT_FALSE(packs({.type = DataType::float16}));
  EXPECT_FALSE(packs({.bytes = mib / 8}));
  EXPECT_FALSE(packs({.topology = Topology::peer_gpus, .nvlink = true}));
}

TEST(Packing, TheSettingOverridesTheTable) {
  EXPECT_FALSE(packs({.setting = false}));
  EXPECT_TRUE(packs({.type = DataType::float32, .bytes = mib / 8, .setting = true}));
  EXPECT_FALSE(packs({.topology = Topology::shared_gpu, .setting = true}));
}

TEST(Packing, NeedsRoomForATile) {
  EXPECT_TRUE(packs({.bytes = 1024 * mib, .ranks = 8, .workspace_bytes = 16 * mib}));
  EXPECT_FALSE(packs({.collective = collectives::all_to_all,
                      .bytes = 72 * mib,
                      .ranks = 72,
                      .workspace_bytes = 16 * mib}));
}

}  // namespace
}  // namespace kingpost::detail
