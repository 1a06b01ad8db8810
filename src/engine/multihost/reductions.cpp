// Reductions in two levels: each host's ranks in rank order, and then the hosts in theirs.
#include <algorithm>
#include <numeric>

#include "engine/multihost/calls.hpp"
#include "engine/multihost/rails.hpp"
#include "engine/multihost/summation.hpp"
#include "tuning/link_model.hpp"

namespace kingpost::detail::multihost {
namespace {

Combiner combiner_for(const Sequence& sequence, DataType type, Op op) {
  const HostMap& hosts = sequence.network.hosts();
  return {type, partial_type(type, sequence.head.order, hosts.hosts() == hosts.ranks()), op,
          hosts.ranks()};
}

/// Whether a GPU leaves the additions of a call with so many elements to its host.
bool is_short(const Scratch& scratch, const Combiner& combiner, std::size_t count) {
  return scratch.pinned.partial != nullptr && combiner.partial_bytes(count) <= scratch.short_bytes;
}

/// For an op that has no buffers on the device but those of a chunk.
NetworkOp on_chunk(NetworkOp op, const ChunkBuffers& buffers) {
  op.adds_on_device = !buffers.inboxes.empty();
  op.device_bytes = op.adds_on_device ? ~std::size_t{0} : 0;
  return op;
}

Move to_partial(const Combiner& combiner, ConstArray elements, std::byte* partial) {
  const bool widens = combiner.result_type != combiner.partial_type;
  return {{Parts::bytes_of(elements)},
          {partial},
          combiner.partial_bytes(elements.count),
          widens ? Move::Kind::widen : Move::Kind::copy,
          elements.type};
}

/// Every rail but the first is idle in a short call. The step on the host that follows holds back
/// their ranks until the first has heard from all hosts.
Task agree_and_run(OpContext& context, const RailWork& work) {
  co_await context.agree_on_host();
  if (work.count != 0 || context.network.hosts().index_of(context.network.rank()) == 0) {
    co_await run_on_rail(context, work);
  }
}

class AllReduce {
 public:
  AllReduce(Sequence& sequence, ConstArray x, Array out, Op op, std::optional<int> root)
      : sequence_(sequence),
        network_(sequence.network),
        scratch_(sequence.steps.scratch),
        combiner_(combiner_for(sequence, x.type, op)),
        x_(x),
        out_(out),
        root_(root),
        index_(network_.hosts().index_of(network_.rank())),
        chunk_count_(scratch_.bytes / combiner_.partial_bytes(1)),
        is_alone_(network_.neighbours().size() == 1),
        is_short_(is_short(scratch_, combiner_, x.count)),
        keeps_result_(root.value_or(network_.rank()) == network_.rank()) {}

  void issue() {
    in_pipeline(
        std::max<std::size_t>(divide_up(x_.count, chunk_count_), 1),
        [this](std::size_t round, int slot) { begin(chunk(round), slot); },
        [this](std::size_t round, int slot) { end(chunk(round), slot); });
  }

 private:
  struct Chunk {
    std::size_t first;
    std::size_t count;
    /// By the ranks of this host. Those without a rail have none.
    Parts slices;
  };

  [[nodiscard]] Chunk chunk(std::size_t round) const {
    const std::size_t first = round * chunk_count_;
    const std::size_t count = std::min(chunk_count_, x_.count - first);
    const int rails = rails_for(combiner_.partial_bytes(count), network_.hosts().fewest());
    const std::size_t most = round_up(divide_up(count, rails), 64);
    std::vector<std::int64_t> counts(network_.neighbours().size());
    for (int rail = 0; rail < rails; ++rail) {
      counts[rail] =
          static_cast<std::int64_t>(std::min(most, count - std::min(rail * most, count)));
    }
    return {first, count, Parts::of(counts)};
  }

  [[nodiscard]] const ChunkBuffers& buffers(int slot) const {
    return is_short_ ? scratch_.pinned : scratch_.slots[slot];
  }

  /// Where the rail leaves this rank's slice.
  [[nodiscard]] Array result_of(const Chunk& chunk, int slot) const {
    if (keeps_result_ && !is_short_) {
      return chunk.slices.in(Parts::slice(out_, chunk.first, chunk.count), index_);
    }
    return {buffers(slot).result, static_cast<std::size_t>(chunk.slices.counts[index_]), x_.type};
  }

  /// Returns this rank's slice of its host's partial result.
  const std::byte* reduce_on_host(const Chunk& chunk, int slot) {
    ConstArray source = Parts::slice(x_, chunk.first, chunk.count);
    if (combiner_.partial_type != x_.type || (is_alone_ && is_short_)) {
      std::byte* const wide = is_alone_ ? buffers(slot).partial : scratch_.packed;
      const Move widen = to_partial(combiner_, source, wide);
      sequence_.steps.move({&widen, 1});
      source = {wide, chunk.count, combiner_.partial_type};
    }
    if (is_alone_) return Parts::bytes_of(source);
    const Array partial(buffers(slot).partial, chunk.slices.counts[index_], source.type);
    sequence_.on_host({collectives::reduce_scatter, source, partial, combiner_.partial_op},
                      {chunk.slices.counts, chunk.slices.counts});
    return buffers(slot).partial;
  }

  void begin(const Chunk& chunk, int slot) {
    const Array result = result_of(chunk, slot);
    const Order order = order_of_hosts(x_.type, combiner_.partial_type, sequence_.head.order);
    const RailLoad load = {network_.hosts().hosts(), combiner_.partial_bytes(result.count),
                           result.bytes(), root_ ? Order::rank : order};
    const RailWork work = {combiner_,
                           choose_exchange(load, network_.has_rdma ? rdma_link : tcp_link,
                                           network_.job.infos[0].exchange),
                           reduce_on_host(chunk, slot),
                           Parts::bytes_of(result),
                           result.count,
                           buffers(slot).inboxes,
                           root_ ? std::optional(network_.hosts().host_of(*root_)) : std::nullopt};
    auto run = [work](OpContext& context) { return agree_and_run(context, work); };
    // Hosts that only send would not hear that the others disagree.
    sequence_.steps.start(
        slot, on_chunk(root_ ? sequence_.greeting_op(run) : sequence_.op(run), buffers(slot)));
  }

  void end(const Chunk& chunk, int slot) {
    sequence_.steps.finish(slot);
    if (root_ && network_.hosts().host_of(*root_) != network_.host()) return;
    const Array whole = keeps_result_ ? Parts::slice(out_, chunk.first, chunk.count)
                                      : Array(scratch_.gathered, chunk.count, x_.type);
    if (is_alone_) {
      sequence_.copy(whole.data, result_of(chunk, slot).data, whole.bytes());
      return;
    }
    sequence_.on_host({collectives::all_gather, result_of(chunk, slot), whole},
                      {chunk.slices.counts, chunk.slices.counts});
  }

  Sequence& sequence_;
  const MultiHostGroup& network_;
  const Scratch& scratch_;
  Combiner combiner_;
  ConstArray x_;
  Array out_;
  std::optional<int> root_;
  int index_;
  std::size_t chunk_count_;
  /// Whether there is nothing to do on the host.
  bool is_alone_;
  bool is_short_;
  bool keeps_result_;
};

/// One round of a reduce-scatter, for a rank that holds its host's partial results for some ranks.
struct Handover {
  struct Slice {
    int rank;
    const std::byte* partial;
    std::size_t count;
  };

  Combiner combiner;
  std::vector<Slice> for_others;
  Slice own;
  std::byte* result;
  std::span<std::byte> inboxes;
  /// Of any rank's slice.
  std::size_t most_count;
};

Task send_slices_piece(const Summation& summation, const Handover& handover, int strand,
                       std::size_t first, std::size_t count) {
  const Combiner& combiner = handover.combiner;
  std::vector<Task> sends;
  for (const Handover::Slice& slice : handover.for_others) {
    if (first >= slice.count) continue;
    const ConstArray piece(slice.partial + combiner.partial_bytes(first),
                           std::min(count, slice.count - first), combiner.partial_type);
    sends.push_back(summation.send(summation.context.path(slice.rank, strand), piece));
  }
  return all(std::move(sends));
}

Task hand_over(OpContext& context, const Handover& handover) {
  const Combiner& combiner = handover.combiner;
  const Summation summation(context, combiner, handover.inboxes,
                            combiner.partial_bytes(handover.most_count));
  std::size_t longest = 0;
  for (const Handover::Slice& slice : handover.for_others) longest = std::max(longest, slice.count);
  const PieceTask send = [&](int strand, std::size_t first, std::size_t count) {
    return send_slices_piece(summation, handover, strand, first, count);
  };
  const PieceTask finish = [&](int strand, std::size_t first, std::size_t count) {
    return summation.gather_and_finish(strand, {},
                                       handover.own.partial + combiner.partial_bytes(first),
                                       handover.result + combiner.result_bytes(first), count);
  };
  const std::size_t piece_count = summation.shard_count();
  std::vector<Task> tasks;
  tasks.push_back(in_strands(longest, piece_count, summation.strands(), send));
  if (handover.own.count != 0) {
    tasks.push_back(in_strands(handover.own.count, piece_count, summation.strands(), finish));
  }
  co_await all(std::move(tasks));
}

}  // namespace

void all_reduce(Sequence& sequence, ConstArray x, Array out, Op op, std::optional<int> root) {
  AllReduce(sequence, x, out, op, root).issue();
}

/// A round takes a slice of every rank's part. Each host reduces it to that rank's agent there.
void reduce_scatter(Sequence& sequence, ConstArray x, const Parts& parts, Array out, Op op) {
  const MultiHostGroup& network = sequence.network;
  const Scratch& scratch = sequence.steps.scratch;
  const Combiner combiner = combiner_for(sequence, x.type, op);
  const std::size_t slice_count =
      std::bit_floor(scratch.bytes / combiner.partial_bytes(network.size()));
  const std::size_t longest = std::ranges::max(parts.counts);
  const bool is_brief =
      longest <= slice_count && is_short(scratch, combiner, longest * network.size());
  const bool is_alone = network.neighbours().size() == 1;
  const auto agent_of = [&](int rank) { return network.hosts().agent(rank, network.host()); };
  std::vector<int> by_agent(network.size());
  std::iota(by_agent.begin(), by_agent.end(), 0);
  std::ranges::stable_sort(by_agent, {}, agent_of);

  const auto begin = [&](std::size_t round, int slot) {
    const std::size_t first = round * slice_count;
    const ChunkBuffers& buffers = is_brief ? scratch.pinned : scratch.slots[slot];
    std::byte* const to =
        Parts::bytes_of(out) + std::min(combiner.result_bytes(first), out.bytes());
    Handover handover = {combiner,
                         {},
                         {},
                         is_brief ? buffers.result : to,
                         buffers.inboxes,
                         std::min(slice_count, longest - first)};
    std::byte* const packing = is_alone ? buffers.partial : scratch.packed;
    std::vector<Move> moves;
    std::vector<std::int64_t> counts(network.neighbours().size());
    std::size_t packed = 0;
    for (const int rank : by_agent) {
      const std::size_t whole = parts.counts[rank];
      if (first >= whole) continue;
      const ConstArray slice =
          Parts::slice(parts.in(x, rank), first, std::min(slice_count, whole - first));
      moves.push_back(to_partial(combiner, slice, packing + combiner.partial_bytes(packed)));
      packed += slice.count;
      std::int64_t& held = counts[network.hosts().index_of(agent_of(rank))];
      const Handover::Slice entry = {rank, buffers.partial + combiner.partial_bytes(held),
                                     slice.count};
      held += static_cast<std::int64_t>(slice.count);
      if (rank == network.rank()) {
        handover.own = entry;
      } else if (agent_of(rank) == network.rank()) {
        handover.for_others.push_back(entry);
      }
    }
    sequence.steps.move(moves);
    const Array partial(buffers.partial, counts[network.hosts().index_of(network.rank())],
                        combiner.partial_type);
    if (!is_alone) {
      sequence.on_host({collectives::reduce_scatter,
                        {packing, packed, partial.type},
                        partial,
                        combiner.partial_op},
                       {counts, counts});
    }
    auto run = [handover = std::move(handover)](OpContext& context) {
      return hand_over(context, handover);
    };
    sequence.steps.start(slot, on_chunk(sequence.greeting_op(std::move(run)), buffers));
  };
  in_pipeline(std::max<std::size_t>(divide_up(longest, slice_count), 1), begin,
              [&](std::size_t /*round*/, int slot) { sequence.steps.finish(slot); });
  if (is_brief) {
    sequence.copy(out.data, scratch.pinned.result,
                  combiner.result_bytes(parts.counts[network.rank()]));
  }
}

}  // namespace kingpost::detail::multihost
