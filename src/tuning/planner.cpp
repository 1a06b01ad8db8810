#include "tuning/planner.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "kingpost/atom/packed_tile.hpp"
#include "kingpost/protocol/roles.hpp"
#include "kingpost/protocol/staging_plan.hpp"
#include "tuning/layout.hpp"
#include "tuning/reducers.hpp"

namespace kingpost::detail {
namespace {

constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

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

/// The reducers that have kernels for a ShortRoute.
constexpr auto has_short_kernels = []<std::size_t... Index>(std::index_sequence<Index...>) {
  return std::array{ReducerAt<Index>::is_common...};
}(std::make_index_sequence<reducer_count>());

/// Works out the extents of counts that were all given on the host, and have been checked there.
void tabulate_counts(const Workspace& workspace, CollectiveWork& work) {
  VariableCounts& lists = work.lists;
  // Every kernel has room for as many values as there can be ranks.
  if (lists.reads_device() || !lists.recv.counts.given() || 4 * workspace.size > max_ranks) return;
  const auto bytes = [&](const CountList& list, int rank) {
    return work.embedded_counts[list.first + rank] << lists.element_shift;
  };
  std::vector<std::int64_t> table;
  table.reserve(std::size_t{4} * workspace.size);
  const auto append = [&](const CountSide& side, Layout layout, int peer, std::int64_t& next) {
    const bool is_whole = layout == Layout::whole;
    table.push_back(is_whole ? 0 : side.offsets.given() ? bytes(side.offsets, peer) : next);
    table.push_back(bytes(side.counts, is_whole ? workspace.rank : peer));
    next += table.back();
  };
  std::int64_t sent = 0;
  std::int64_t received = 0;
  for (int peer = 0; peer < workspace.size; ++peer) {
    append(lists.send, work.call.input_layout, peer, sent);
    append(lists.recv, work.call.output_layout, peer, received);
  }
  work.embedded_counts = std::move(table);
  lists.is_tabulated = true;
}

/// A direct reduction reads all of its input at once, so it gains from a longer prefetch than other
/// calls do. With variable counts, much of the input may not be sent.
bool prefetches(const Collective& collective, const Call& call) {
  constexpr std::size_t mib = 1 << 20;
  const bool reads_at_once = collective.action == Action::reduce && call.signature.exposure != 0;
  return !call.signature.variable && call.input_capacity_bytes <= (reads_at_once ? 8 : 1) * mib;
}

}  // namespace

std::optional<ShortRoute> short_route(const Workspace& workspace, const CollectiveWork& work) {
  const Call& call = work.call;
  if (workspace.size > ShortRoute::rank_limit) return std::nullopt;
  const Flow flow(call, workspace.rank, call.plan.relayed);
  if (!call.signature.variable) return ShortRoute(flow, workspace.rank, workspace.size);
  if (!work.lists.is_tabulated ||
      std::max(call.input_capacity_bytes, call.output_capacity_bytes) >> 32 != 0) {
    return std::nullopt;
  }
  PairTable table;
  for (int peer = 0; peer < workspace.size; ++peer) {
    table.outgoing[peer] = tabulated_extent(work.embedded_counts.data(), 2 * peer);
    table.incoming[peer] = tabulated_extent(work.embedded_counts.data(), 2 * peer + 1);
  }
  return ShortRoute(flow.over(&table), workspace.rank, workspace.size);
}

Planner::Limits Planner::limits(const Collective& collective, const Tuning& tuning,
                                std::size_t bytes) const {
  const int owners = workspace_.size - (collective.root == Root::none ? 0 : 1);
  Limits limits = {tuning.one_hop_bytes, tuning.packet_bytes, tuning.window_packet_bytes};
  if (settings_.hops) limits.one_hop_bytes = settings_.hops == 1 ? unlimited : 0;
  if (!can_relay(collective) || owners < 2) limits.one_hop_bytes = unlimited;

  // On one GPU all pairs' packets share the memory, and only the root's pairs have any.
  if (machine_.topology == Topology::shared_gpu && collective.root != Root::none &&
      !can_relay(collective)) {
    for (std::size_t* const limit : {&limits.packet_bytes, &limits.direct_packet_bytes}) {
      *limit = std::min<std::size_t>(*limit, workspace_.packet_slot_bytes) *
               divide_up(workspace_.size, 2);
    }
  }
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

std::size_t Planner::least_packed_bytes() const {
  if (!machine_.has_pcie_links() || settings_.pack == false) return unlimited;
  return settings_.pack ? 0 : machine_.table->pack_from_bytes.value_or(unlimited);
}

std::size_t Planner::least_packed_message_bytes() const {
  return workspace_.ring_padding_bytes == 0 ? unlimited : least_packed_bytes();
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
  // Pulled, all of a scatter's chunks would have to share the root's workspace.
  const bool scatters = collective.root == Root::sends && collective.input == Layout::parts;
  call.plan = {.packet_limit_bytes = static_cast<std::uint32_t>(limit.packet_bytes),
               .direct_packet_limit_bytes = static_cast<std::uint32_t>(limit.direct_packet_bytes),
               .relayed = call.bytes > limit.one_hop_bytes,
               .staged_direction = settings_.direction.value_or(scatters ? Direction::push
                                                                         : tuning.staged.direction),
               .admission = settings_.admission.value_or(Admission::after_headers)};

  if (call.signature.variable) tabulate_counts(workspace_, work);
  std::uint8_t& exposure = call.signature.exposure;
  const std::optional<std::size_t> pair_bytes = longest_pair(work);
  if (pair_bytes &&
      *pair_bytes <= (exposure != 0 ? limit.direct_packet_bytes : limit.packet_bytes)) {
    // With variable counts, other pairs may be long.
    exposure = call.signature.variable && exposure != 0 ? exposure | stands_aside : 0;
    plan_packets(*pair_bytes, work);
  } else {
    // One hop spares a fence but reads more, which pays only just above the sizes of packets.
    const bool takes_one_hop =
        !call.plan.relayed && (settings_.hops || call.bytes / 2 <= limit.direct_packet_bytes);
    if (exposure != 0 && can_relay(collective) && collective.action == Action::reduce &&
        takes_one_hop && !buffers_overlap(call)) {
      exposure |= keeps_input;
    }
    plan_streaming(tuning, work);
  }
  if (prefetches(collective, call)) {
    call.plan.prefetch_bytes = static_cast<std::uint32_t>(
        round_up(divide_up(call.input_capacity_bytes, work.launch.blocks), grain_bytes));
  }
  call.set_fingerprint();
}

std::optional<std::size_t> Planner::longest_pair(const CollectiveWork& work) const {
  if (!work.call.signature.variable) return work.call.bytes;
  if (machine_.topology == Topology::cpu || !has_short_kernels[work.launch.reducer]) {
    return std::nullopt;
  }
  const std::optional<ShortRoute> route = short_route(workspace_, work);
  return route ? std::optional<std::size_t>(route->longest()) : std::nullopt;
}

void Planner::plan_packets(std::size_t pair_bytes, CollectiveWork& work) const {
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
      divide_up(call.plan.relayed ? call.share_bytes : pair_bytes, std::size_t{8} * gpu_warp_width);
  const bool by_peer =
      call.plan.relayed || call.input_layout == Layout::parts || work.launch.reducer == 0;
  const std::size_t warps = rows * (by_peer ? workspace_.size : 1);
  constexpr std::size_t block_warps = kernel_block_threads / gpu_warp_width;
  const std::size_t blocks = warps <= 8 ? 1 : divide_up(warps, 4);
  launch.blocks = std::min(
      settings_.blocks.value_or(static_cast<int>(std::min<std::size_t>(blocks, block_limit))),
      max_blocks);
  const auto threads_for = [&](std::size_t data_warps) {
    const std::size_t wanted = std::min(divide_up(data_warps + 1, launch.blocks), block_warps);
    return settings_.threads.value_or(static_cast<int>(wanted) * gpu_warp_width);
  };
  launch.threads = threads_for(warps);
  if (workspace_.size <= ShortRoute::rank_limit) {
    const bool one_pass =
        warps < static_cast<std::size_t>(launch.blocks) * launch.threads / gpu_warp_width &&
        !(call.plan.relayed && launch.reducer == 0);
    launch.packets = one_pass ? PacketShape::one_pass : PacketShape::unrolled;
    if (!one_pass && by_peer && has_short_kernels[launch.reducer] && work.grain_of_runs == 0) {
      // A warp then takes four rows at a time, and one with none would only lengthen the launch.
      launch.threads = threads_for(divide_up(rows, 4) * workspace_.size);
    }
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
  // Half a block is what a GPU with little shared memory gets. Any GPU can be made to try it.
  const bool halved = settings_.threads.value_or(kernel_block_threads) < kernel_block_threads;
  launch.threads = machine_.topology == Topology::cpu ? 1 : kernel_block_threads / (halved ? 2 : 1);

  // Variable counts could be of any size.
  const bool long_staged = call.signature.variable || call.bytes > tuning.staged.long_bytes;
  // They always pull, so ranks may differ in this guess.
  const std::size_t part_bytes =
      call.signature.variable
          ? std::max(call.input_capacity_bytes, call.output_capacity_bytes) / ranks
          : call.bytes;
  const bool long_direct = part_bytes > tuning.direct.long_bytes;
  call.plan.direct_direction =
      settings_.direction.value_or(long_direct ? tuning.direct.direction : Direction::pull);
  const bool exposes = call.signature.exposure != 0;
  // Of a reduction to a root on one GPU, the SMs set the pace, as they do in a direct call.
  const bool shares_gpu = machine_.topology == Topology::shared_gpu;
  const bool relays_to_root = call.plan.relayed && call.receivers.count == 1;
  const AtomKind tuned =
      exposes || (shares_gpu && relays_to_root) ? tuning.direct.atom : tuning.staged.atom;
  const bool takes_tuned =
      (exposes ? long_direct : long_staged) && std::ranges::find(atoms_, tuned) != atoms_.end();
  launch.atom = takes_tuned ? tuned : atom();

  const StagingCells cells(call, ranks);
  std::size_t block_room =
      staging_bytes(workspace_) / launch.blocks / 2 / (cells.first_hop + cells.relay);
  // Whole tiles, where there is room for one.
  constexpr std::size_t tile_bytes = 4096;
  const bool is_long = call.signature.variable ? least_packed_bytes() != unlimited
                                               : call.bytes >= least_packed_bytes();
  // Most float32 shrinks by an eighth, which does not pay for unpacking every term of a sum.
  const bool pays =
      settings_.pack || call.signature.type != DataType::float32 || launch.reducer == 0;
  call.plan.packs = work.may_pack && is_long && pays && blocks_in_tile(call.signature.type) != 0 &&
                    block_room / 17 * 16 >= tile_bytes;
  if (call.plan.packs) block_room = block_room / 17 * 16;
  const std::size_t least_chunk = call.plan.packs ? tile_bytes : grain_bytes;
  // Teams are a power of two, to divide a block's warps, and each needs a chunk of a few rows.
  const std::size_t wanted_teams = settings_.teams.value_or(long_staged ? tuning.staged.teams : 1);
  const std::size_t teams = std::bit_floor(std::clamp<std::size_t>(
      std::min(wanted_teams, block_room / std::max<std::size_t>(least_chunk, 1024)), 1,
      machine_.teams));
  std::size_t chunk = long_staged ? tuning.staged.step_bytes / cells.first_hop / teams : unlimited;
  // On one GPU a step's size keeps the cells of all pairs in the cache. Uneven pairs leave cells
  // part empty, and with a root fewer pairs have data.
  if (shares_gpu && (call.signature.variable || relays_to_root)) {
    chunk = 2 * std::min(chunk, block_room);
  } else if (shares_gpu && (call.senders.count == 1 || call.receivers.count == 1)) {
    chunk = unlimited;
  }
  // A packed step takes longer to get going, which tells where there are many.
  const std::size_t stripe_bytes =
      (call.plan.relayed ? call.share_bytes : call.bytes) / launch.blocks / teams;
  if (call.plan.packs && stripe_bytes / 16 >= std::max(round_down(chunk, tile_bytes), tile_bytes))
    chunk *= 2;
  if (settings_.chunk_bytes) chunk = *settings_.chunk_bytes;
  chunk = std::min(chunk, block_room / teams);

  call.plan.team_shift = static_cast<std::uint8_t>(std::countr_zero(teams));
  call.plan.chunk_bytes = static_cast<std::uint32_t>(std::max<std::size_t>(
      round_down(chunk, chunk >= tile_bytes ? tile_bytes : grain_bytes), least_chunk));
  call.plan.block_fraction = fraction_of(launch.blocks);
  call.plan.team_fraction = fraction_of(launch.blocks * static_cast<int>(teams));
}

}  // namespace kingpost::detail
