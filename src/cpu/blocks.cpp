#include "cpu/blocks.hpp"

#include <array>
#include <utility>

#include "communicator/reducers.hpp"
#include "cpu/staging.hpp"
#include "cpu/vector_atom.hpp"
#include "kingpost/protocol/roles.hpp"
#include "kingpost/protocol/streaming.hpp"

namespace kingpost::detail {
namespace {

/// The atom of a collective. It knows which lines are worth keeping in this core's cache.
class CollectiveAtom {
 public:
  explicit CollectiveAtom(const CollectiveWork& work)
      : work_(work), copy_(copy_loop(work.launch.atom)) {
    // A long output would leave the cache before it is used. In place, its lines are there anyway.
    constexpr std::size_t long_bytes = 4 << 20;
    const Call& call = work.call;
    if (call.output_capacity_bytes >= long_bytes && !buffers_overlap(call)) {
      streamed_bytes_ = call.output_capacity_bytes;
    }
  }

  template <class Team, class Reducer>
  void run(const Team& /*team*/, const Reducer& /*reducer*/, const WorkList& list) const {
    if (list.reduce_bytes != 0) reduce(list);
    const bool claims_cells = answers_in_place(work_.call);
    for (int index = 0; list.longest_bytes != 0 && index < list.transfer_count; ++index) {
      const Transfer& transfer = list.transfers[list.first_transfer + index];
      if (transfer.bytes == 0 || transfer.source == transfer.destination) continue;
      const bool from_input =
          lies_in(transfer.source, work_.call.input, work_.call.input_capacity_bytes);
      copy_(transfer, {stores_to(transfer.destination), claims_cells && !from_input});
    }
  }

 private:
  static bool lies_in(const std::byte* address, const std::byte* buffer, std::size_t bytes) {
    return address_of(address) - address_of(buffer) < bytes;
  }

  [[nodiscard]] Stores stores_to(const std::byte* address) const {
    return lies_in(address, work_.call.output, streamed_bytes_) ? Stores::streaming
                                                                : Stores::cached;
  }

  void reduce(const WorkList& list) const {
    if (list.destination_count == 0) return;
    reduce_loop(work_.launch.atom, work_.launch.reducer, stores_to(list.destinations[0]))(
        work_.call.reduction, std::span(list.sources).first(list.source_count),
        std::span(list.destinations).first(list.destination_count), list.reduce_bytes);
  }

  const CollectiveWork& work_;
  CopyLoop copy_;
  std::size_t streamed_bytes_ = 0;
};

struct CpuScratch : StreamingScratch {
  CpuStagingPlan teams[1];
};

void claim_line(const void* address) {
#ifdef __x86_64__
  // Compilers leave it out unless told that the processor has it, but those without it ignore it.
  asm volatile("prefetchw %0" ::"m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

/// A core's stores take their lines one after another. Asking first lets those waits overlap.
void claim_flags(const Workspace& workspace, ThreadTeam block) {
  const Mailbox mailbox(workspace, load_relaxed(&workspace.tickets[block.index()]) >> ticket_shift);
  for (int distance = 1; distance < workspace.size; ++distance) {
    const int peer = workspace.peer_after(distance);
    if (is_herald(block)) claim_line(mailbox.header(peer, workspace.rank));
    claim_line(mailbox.progress(peer, workspace.rank, block.index()));
  }
}

template <class Reducer>
bool run_with(const Workspace& workspace, const CollectiveWork& work, ThreadTeam block) {
  const Reducer reducer(work.call.reduction);
  if (work.launch.packets) {
    const Flow flow(work.call, workspace.rank, work.call.plan.relayed);
    return run_packets<GeneralPackets<>>(workspace, work.call, flow, block, reducer);
  }
  claim_flags(workspace, block);
  CollectiveAtom atom(work);
  CpuScratch scratch;
  return Streaming(workspace, work.call, work.lists, work.embedded_counts.data(), block, reducer,
                   atom, scratch)
      .run();
}

constexpr auto runners = []<std::size_t... Index>(std::index_sequence<Index...>) {
  return std::array{run_with<ReducerAt<Index>>...};
}(std::make_index_sequence<reducer_count>());

}  // namespace

bool run_block(const Workspace& workspace, const CollectiveWork& work, ThreadTeam block) {
  const DefaultArithmetic arithmetic;
  return runners[work.launch.reducer](workspace, work, block);
}

bool run_block(const Workspace& workspace, const ExchangeWork& work, ThreadTeam block) {
  VectorAtom atom(nullptr, {});
  return Exchange(workspace, work.links.data(), static_cast<int>(work.links.size()), work.rings,
                  work.messages.data(), block, atom)
      .run();
}

}  // namespace kingpost::detail
