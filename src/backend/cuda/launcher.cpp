#include "backend/cuda/launcher.hpp"

#include <algorithm>
#include <utility>

#include <bit>
#include "kingpost/protocol/streaming.hpp"
#include "tuning/planner.hpp"

namespace kingpost::detail {
namespace {

static_assert(all_messages == message_limit);

std::size_t index_of(AtomKind atom) {
  return static_cast<std::size_t>(atom) - static_cast<std::size_t>(AtomKind::registers);
}

template <std::size_t... Index>
std::array<ReducerKernels, reducer_count> all_reducer_kernels(
    std::index_sequence<Index...> /*indices*/) {
  return {reducer_kernels<Index>()...};
}

std::vector<void (*)()>& preloads() {
  static std::vector<void (*)()> all;
  return all;
}

}  // namespace

Preload::Preload(void (*load)()) { preloads().push_back(load); }

Launcher::Launcher(const Gpu& gpu)
    : by_reducer_(all_reducer_kernels(std::make_index_sequence<reducer_count>())),
      common_(common_kernels()),
      architecture_(architecture_of(common_.store_to_all, gpu)),
      shared_bytes_(gpu.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) -
                    sizeof(StreamingScratch) - team_limit * sizeof(StagingPlan)),
      exchange_arguments_(std::make_unique<ExchangeArguments<all_messages>>()) {
  for (const ReducerKernels& kernels : by_reducer_) {
    for (const auto& by_shape : {kernels.packets, kernels.unaligned_packets}) {
      for (const auto& by_ranks : by_shape) {
        for (const void* const kernel : by_ranks) load_kernel(kernel);
      }
    }
  }
  for (const ReducerKernels& kernels : by_reducer_) {
    for (const void* const kernel : kernels.packing) {
      if (kernel != nullptr) load_kernel(kernel, shared_bytes(PackingAtom::warp_scratch_bytes));
    }
  }
  for (const void* const kernel : common_.packing_exchange)
    load_kernel(kernel, shared_bytes(PackingAtom::warp_scratch_bytes));
  for (const auto load : preloads()) load();
}

std::vector<AtomKind> Launcher::atoms() const {
  std::vector<AtomKind> atoms = {AtomKind::registers};
  if (architecture_ >= 80) atoms.push_back(AtomKind::cp_async);
  if (architecture_ >= 90) atoms.push_back(AtomKind::bulk);
  return atoms;
}

int Launcher::block_threads(std::uint32_t warp_scratch_bytes) const {
  const std::size_t full_bytes =
      std::size_t{warp_scratch_bytes} * kernel_block_threads / gpu_warp_width;
  return full_bytes <= shared_bytes_ ? kernel_block_threads : kernel_block_threads / 2;
}

std::uint32_t Launcher::shared_bytes(std::uint32_t warp_scratch_bytes) const {
  return warp_scratch_bytes * block_threads(warp_scratch_bytes) / gpu_warp_width;
}

void Launcher::load(AtomKind atom) {
  const std::size_t index = index_of(atom);
  if (std::exchange(loaded_[index], true)) return;
  const std::uint32_t bytes = shared_bytes(common_.warp_scratch_bytes[index]);
  for (const ReducerKernels& kernels : by_reducer_) {
    load_kernel(kernels.streaming[index], bytes);
    load_kernel(kernels.streaming_all_counts[index], bytes);
  }
  load_kernel(common_.exchange[index], bytes);
  load_kernel(common_.exchange_all_messages[index], bytes);
}

void Launcher::launch(const Workspace& workspace, const CollectiveWork& work,
                      cudaStream_t stream) const {
  const Launch& launch = work.launch;
  const ReducerKernels& kernels = by_reducer_[launch.reducer];
  if (launch.packets) {
    PacketArguments arguments = {workspace, {}, work.call};
    if (launch.packets != PacketShape::general) arguments.route = *short_route(workspace, work);
    const auto& by_shape =
        arguments.route.is_aligned(work.call) ? kernels.packets : kernels.unaligned_packets;
    void* pointer = &arguments;
    const std::size_t by_ranks = workspace.size <= 2 ? 0 : workspace.size <= 4 ? 1 : 2;
    start_kernel(by_shape[static_cast<std::size_t>(*launch.packets)][by_ranks], &pointer,
                 {launch.blocks, launch.threads, 0, overlaps(work.call.plan)}, stream);
    return;
  }
  StreamingArguments<all_counts> arguments = {workspace, work.call, work.lists, {}};
  std::ranges::copy(work.embedded_counts, std::begin(arguments.embedded_counts));
  void* pointer = &arguments;
  const std::size_t atom = index_of(launch.atom);
  const bool has_few = work.embedded_counts.size() <= few_counts;
  const bool packs = work.call.plan.packs;
  const std::uint32_t scratch_bytes =
      packs ? PackingAtom::warp_scratch_bytes : common_.warp_scratch_bytes[atom];
  start_kernel(packs ? kernels.packing[has_few ? 0 : 1]
                     : (has_few ? kernels.streaming : kernels.streaming_all_counts)[atom],
               &pointer,
               {launch.blocks, std::min(launch.threads, block_threads(scratch_bytes)),
                scratch_bytes, overlaps(work.call.plan)},
               stream);
}

void Launcher::launch(const Program& program, const CollectiveWork& work,
                      cudaStream_t stream) const {
  start_kernel(program.kernel, const_cast<void**>(program.parameters),
               {work.launch.blocks, work.launch.threads, program.warp_scratch_bytes,
                overlaps(work.call.plan)},
               stream);
}

void Launcher::launch(const Workspace& workspace, const ExchangeWork& work, cudaStream_t stream) {
  ExchangeHead& head = exchange_arguments_->head;
  head.workspace = workspace;
  head.link_count = static_cast<int>(work.links.size());
  head.rings = work.rings;
  std::ranges::copy(work.links, std::begin(head.links));
  std::ranges::copy(work.messages, std::begin(exchange_arguments_->messages));

  head.least_packed_bytes = work.least_packed_bytes;
  const std::size_t atom = index_of(work.atom);
  const std::size_t size = work.messages.size() <= few_messages ? 0 : 1;
  const void* kernel = (size == 0 ? common_.exchange : common_.exchange_all_messages)[atom];
  std::uint32_t scratch_bytes = common_.warp_scratch_bytes[atom];
  const auto is_packed = [&](const Message& message) {
    return message.bytes() >= work.least_packed_bytes && blocks_in_tile(message.type()) != 0;
  };
  const auto has_packed = [&](const Link& link) {
    return link.may_pack && std::any_of(work.messages.begin() + link.first,
                                        work.messages.begin() + link.end, is_packed);
  };
  const Companion* const companion = work.companion;
  if (companion != nullptr || std::ranges::any_of(work.links, has_packed)) {
    kernel = (companion != nullptr ? companion->kernels : common_.packing_exchange)[size];
    scratch_bytes = PackingAtom::warp_scratch_bytes;
  }

  // A team for each ring if there is room, spread over as many SMs as allowed.
  const int rings = head.link_count * head.rings;
  const int other_blocks = companion != nullptr ? companion->blocks : 0;
  head.blocks = std::clamp(work.max_blocks - other_blocks, 1, rings);
  const int most_threads = block_threads(scratch_bytes);
  const int teams =
      std::min((rings + head.blocks - 1) / head.blocks, most_threads / least_exchange_team_threads);
  // A warp moves 4 KiB at a time, and a step is two slots.
  const auto step_threads = static_cast<int>(workspace.ring_slot_bytes / 2048 * gpu_warp_width);
  head.team_threads = static_cast<int>(std::bit_floor<unsigned>(
      std::clamp(step_threads, least_exchange_team_threads, most_threads / teams)));
  std::array<const void*, 2> arguments = {exchange_arguments_.get(),
                                          companion != nullptr ? companion->argument : nullptr};
  start_kernel(kernel, const_cast<void**>(arguments.data()),
               {head.blocks + other_blocks, teams * head.team_threads, scratch_bytes,
                overlaps({.admission = work.admission})},
               stream);
}

void Launcher::store_to_all(Workspace workspace, std::uint32_t offset, std::uint64_t word,
                            cudaStream_t stream) const {
  std::array<void*, 3> arguments = {&workspace, &offset, &word};
  start_kernel(common_.store_to_all, arguments.data(), {1, workspace.size}, stream);
}

}  // namespace kingpost::detail
