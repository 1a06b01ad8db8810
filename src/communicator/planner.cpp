#include "communicator/planner.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "communicator/layout.hpp"
#include "kingpost/protocol/roles.hpp"
#include "kingpost/protocol/short_route.hpp"
#include "kingpost/protocol/staging_plan.hpp"

namespace kingpost::detail {
namespace {

constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();
constexpr int gpu_warp = 32;
constexpr int gpu_block_threads = 512;

std::uint32_t fraction_of(int teams) {
  return static_cast<std::uint32_t>(divide_up(1 << 20, teams));
}

bool can_relay(const Collective& collective) {
  return collective.input == Layout::whole && collective.output == Layout::whole;
}

/// The bytes that a rank's grid reads or writes, whichever are more.
std::size_t footprint(const Call& call, int ranks) {
  const bool has_parts = call.input_layout == Layout::parts || call.output_layout == Layout::parts;
  return call.bytes * (has_parts ? ranks : 1);
}

}  // namespace

Planner::Limits Planner::limits(const Collective& collective, const Tuning& tuning,
                                std::size_t bytes) const {
  const int owners = workspace_.size - (collective.root == Root::none ? 0 : 1);
  Limits limits = {tuning.one_hop_bytes, tuning.packet_bytes, tuning.window_packet_bytes};
  if (settings_.hops) limits.one_hop_bytes = settings_.hops == 1 ? unlimited : 0;
  if (!can_relay(collective) || owners < 2) limits.one_hop_bytes = unlimited;

  if (settings_.mode) {
    limits.packet_bytes = limits.direct_packet_bytes =
        settings_.mode == packet_mode ? unlimited : 0;
  }
  const std::size_t slot_bytes = workspace_.packet_slot_bytes;
  const std::size_t capacity =
      bytes > limits.one_hop_bytes ? slot_bytes / 4 * owners : slot_bytes / 2;
  limits.packet_bytes = std::min(limits.packet_bytes, capacity);
  limits.direct_packet_bytes = std::min(limits.direct_packet_bytes, limits.packet_bytes);
  return limits;
}

std::vector<std::size_t> Planner::thresholds(const Collective& collective) const {
  const Tuning& tuning = find_tuning(machine_, collective, workspace_.size);
  const Limits small = limits(collective, tuning, 0);
  const Limits large = limits(collective, tuning, unlimited);
  std::vector<std::size_t> sizes = {small.one_hop_bytes,       small.packet_bytes,
                                    small.direct_packet_bytes, large.packet_bytes,
                                    large.direct_packet_bytes, tuning.staged.long_bytes,
                                    tuning.direct.long_bytes};
  std::erase_if(sizes, [](std::size_t size) { return size == 0 || size == unlimited; });
  std::ranges::sort(sizes);
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  return sizes;
}

void Planner::plan(const Collective& collective, CollectiveWork& work) const {
  Call& call = work.call;
  const int ranks = workspace_.size;
  const Tuning& tuning = find_tuning(machine_, collective, ranks);
  Limits limit = limits(collective, tuning, call.bytes);
  if (work.grain_of_runs != 0) {
    // Only a packet kernel can put packets into runs, and only whole words.
    limit.direct_packet_bytes = limit.packet_bytes =
        work.grain_of_runs % 8 == 0 ? limit.packet_bytes : 0;
  }

  if (can_relay(collective))
    assign_owners(ranks, collective.root == Root::none ? max_ranks : call.signature.root, call);
  if (settings_.mode && settings_.mode != direct_mode) call.signature.exposure = 0;
  call.plan = {.packet_limit_bytes = static_cast<std::uint32_t>(limit.packet_bytes),
               .direct_packet_limit_bytes = static_cast<std::uint32_t>(limit.direct_packet_bytes),
               .relayed = call.bytes > limit.one_hop_bytes,
               .staged_direction = settings_.direction.value_or(tuning.staged.direction),

               .admission = settings_.admission.value_or(Admission::after_headers)};

  if (!call.signature.variable &&
      call.bytes <=
          (call.signature.exposure != 0 ? limit.direct_packet_bytes : limit.packet_bytes)) {
    call.signature.exposure = 0;
    plan_packets(work);
  } else {
    plan_streaming(tuning, work);
  }
  call.signature_word = std::bit_cast<std::uint64_t>(call.signature);
}

void Planner::plan_packets(CollectiveWork& work) const {
  const Call& call = work.call;
  Launch& launch = work.launch;
  launch.packets = PacketShape::general;
  launch.atom = atom();
  const int max_blocks = call.signature.max_blocks;
  if (machine_.topology == Topology::cpu) {
    launch.blocks = static_cast<int>(std::clamp<std::size_t>(call.bytes / 1024, 1, max_blocks));
    return;
  }

  // A warp for each row of 32 words if there is room, and one for the headers.
  const std::size_t rows =
      divide_up(call.plan.relayed ? call.share_bytes : call.bytes, std::size_t{8} * gpu_warp);
  const bool by_peer =
      call.plan.relayed || call.input_layout == Layout::parts || work.launch.reducer == 0;
  const std::size_t warps = rows * (by_peer ? workspace_.size : 1);
  constexpr std::size_t block_warps = gpu_block_threads / gpu_warp;
  const std::size_t blocks = warps <= 8 ? 1 : divide_up(warps, 4);
  launch.blocks = std::min(
      settings_.blocks.value_or(static_cast<int>(std::min<std::size_t>(blocks, block_limit))),
      max_blocks);
  const std::size_t wanted = std::min(divide_up(warps + 1, launch.blocks), block_warps);
  launch.threads = settings_.threads.value_or(static_cast<int>(wanted) * gpu_warp);
  if (workspace_.size <= ShortRoute::rank_limit &&
      (address_of(call.input) | address_of(call.output) | call.bytes) % 8 == 0) {
    const bool one_pass =
        warps < static_cast<std::size_t>(launch.blocks) * launch.threads / gpu_warp &&
        !(call.plan.relayed && launch.reducer == 0);
    launch.packets = one_pass ? PacketShape::one_pass : PacketShape::unrolled;
    if (one_pass && !settings_.guards && call.signature.operation == Operation::all_reduce &&
        !call.plan.relayed && call.bytes != 0) {
      launch.packets = PacketShape::unguarded;
    }
  }
}

void Planner::plan_streaming(const Tuning& tuning, CollectiveWork& work) const {
  Call& call = work.call;
  Launch& launch = work.launch;
  const int ranks = workspace_.size;
  const int max_blocks = call.signature.max_blocks;
  // A block takes a whole SM, which it must not do before the last call has all its peers.
  if (call.plan.admission == Admission::at_start) call.plan.admission = Admission::at_end;
  const std::size_t blocks =
      call.signature.variable ? max_blocks : divide_up(footprint(call, ranks), 4096);
  launch.blocks = std::min(
      settings_.blocks.value_or(static_cast<int>(std::min<std::size_t>(blocks, block_limit))),
      max_blocks);
  launch.threads = machine_.topology == Topology::cpu ? 1 : gpu_block_threads;

  // Variable counts could be of any size.
  const bool long_staged = call.signature.variable || call.bytes > tuning.staged.long_bytes;
  const bool long_direct = call.bytes > tuning.direct.long_bytes;
  call.plan.direct_direction =
      settings_.direction.value_or(long_direct ? tuning.direct.direction : Direction::pull);
  const bool exposes = call.signature.exposure != 0;
  const AtomKind tuned = exposes ? tuning.direct.atom : tuning.staged.atom;
  const bool takes_tuned =
      (exposes ? long_direct : long_staged) && std::ranges::find(atoms_, tuned) != atoms_.end();
  launch.atom = takes_tuned ? tuned : atom();

  const bool multicast = call.input_layout == Layout::whole && !call.plan.relayed;
  const StagingCells cells(ranks, call.plan.staged_direction, multicast, call.plan.relayed);
  const std::size_t block_room =
      staging_bytes(workspace_) / launch.blocks / 2 / (cells.first_hop + cells.relay);
  // Teams are a power of two, to divide a block's warps, and each needs a chunk of a few rows.
  const std::size_t wanted_teams = settings_.teams.value_or(long_staged ? tuning.staged.teams : 1);
  const std::size_t teams = std::bit_floor(
      std::clamp<std::size_t>(std::min(wanted_teams, block_room / 1024), 1, machine_.teams));
  std::size_t chunk = long_staged ? tuning.staged.step_bytes / cells.first_hop / teams : unlimited;
  if (settings_.chunk_bytes) chunk = *settings_.chunk_bytes;
  chunk = std::min(chunk, block_room / teams);

  call.plan.team_shift = static_cast<std::uint8_t>(std::countr_zero(teams));
  // Whole tiles, where there is room for one.
  constexpr std::size_t tile_bytes = 4096;
  call.plan.chunk_bytes = static_cast<std::uint32_t>(std::max<std::size_t>(
      round_down(chunk, chunk >= tile_bytes ? tile_bytes : grain_bytes), grain_bytes));
  call.plan.block_fraction = fraction_of(launch.blocks);
  call.plan.team_fraction = fraction_of(launch.blocks * static_cast<int>(teams));
}

}  // namespace kingpost::detail
