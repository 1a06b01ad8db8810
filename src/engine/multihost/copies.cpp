// The collectives that only move bytes. Each byte enters a host once.
#include <algorithm>

#include <bit>
#include "engine/multihost/calls.hpp"

namespace kingpost::detail::multihost {
namespace {

constexpr int wave_peers = 8;

/// Whether `from` hands its part of an all-gather to `to`, on another host.
bool hands_over(const HostMap& hosts, int from, int to) {
  return hosts.host_of(from) != hosts.host_of(to) && hosts.agent(from, hosts.host_of(to)) == to;
}

Task gather_at_agents(OpContext& context, ConstArray x, Array out, const Parts& parts) {
  const HostMap& hosts = context.network.hosts();
  const int rank = context.network.rank();
  const int peers = std::min(hosts.hosts() - 1, wave_peers);
  const std::function with = [&](std::vector<Task>& tasks, int to, int from) {
    if (x.count != 0 && hands_over(hosts, rank, to)) {
      tasks.push_back(context.send(context.path(to), x, peers));
    }
    if (parts.counts[from] != 0 && hands_over(hosts, from, rank)) {
      tasks.push_back(context.receive(context.path(from), parts.in(out, from), peers));
    }
  };
  co_await in_waves(context, with);
}

Task relay_piece(OpContext& context, int from, std::vector<int> to, int strand, Array piece) {
  if (from >= 0) co_await context.receive_piece(context.path(from, strand), piece);
  std::vector<Task> sends;
  sends.reserve(to.size());
  for (const int peer : to) sends.push_back(context.send_piece(context.path(peer, strand), piece));
  co_await all(std::move(sends));
}

/// A long buffer flows down a chain of hosts, and a short one goes from the root to each.
Task relay(OpContext& context, Array x, int root) {
  const HostMap& hosts = context.network.hosts();
  if (hosts.agent(root, context.network.host()) != context.network.rank()) co_return;
  const int count = hosts.hosts();
  const auto agent_at = [&](int place) {
    return hosts.agent(root, (hosts.host_of(root) + place) % count);
  };
  const int own_place = (context.network.host() - hosts.host_of(root) + count) % count;
  const bool in_chain = x.bytes() > net::payload_limit;
  std::vector<int> to;
  for (int place = 1; place < count; ++place) {
    if ((in_chain ? place - 1 : 0) == own_place) to.push_back(agent_at(place));
  }
  const int from = own_place == 0 ? -1 : agent_at(in_chain ? own_place - 1 : 0);
  const auto relay_one = [&](int strand, Array piece) {
    return relay_piece(context, from, to, strand, piece);
  };
  co_await in_strands(x, context.strands_for(x.bytes(), in_chain ? 1 : count - 1), relay_one);
}

Task send_part(OpContext& context, int peer, ConstArray part, bool with_count) {
  if (with_count) co_await send_count(context, peer, static_cast<std::int64_t>(part.count));
  if (part.count != 0) co_await context.send(context.path(peer), part, peers_in_wave(context));
}

Task receive_part(OpContext& context, int peer, Array part, bool with_count) {
  if (with_count) co_await expect_count(context, peer, static_cast<std::int64_t>(part.count));
  if (part.count != 0) co_await context.receive(context.path(peer), part, peers_in_wave(context));
}

Task swap_parts(OpContext& context, ConstArray x, const Parts& sent, Array out,
                const Parts& received, bool with_counts) {
  const std::function with = [&](std::vector<Task>& tasks, int to, int from) {
    if (!context.network.is_neighbour(to))
      tasks.push_back(send_part(context, to, sent.in(x, to), with_counts));
    if (!context.network.is_neighbour(from)) {
      tasks.push_back(receive_part(context, from, received.in(out, from), with_counts));
    }
  };
  co_await in_waves(context, with);
}

/// The parts of this host's other ranks. The buffer is dropped if they are empty: it may then be
/// this rank's part of the other buffer.
template <class Void>
Parts on_host(const MultiHostGroup& network, const Parts& parts, BasicArray<Void>& buffer) {
  Parts own;
  for (const int rank : network.neighbours()) {
    own.counts.push_back(rank == network.rank() ? 0 : parts.counts[rank]);
    own.offsets.push_back(own.counts.back() == 0 ? 0 : parts.offsets[rank]);
  }
  if (std::ranges::max(own.counts) == 0) buffer = {nullptr, 0, buffer.type};
  return own;
}

/// Hands round the parts that this host's ranks hold. Ranks that follow each other, and whose
/// agents do, are one all-gather in place. Those with a part from another host are `arrived` ones.
void gather_on_host(Sequence& sequence, Array out, const Parts& parts, bool arrived) {
  const MultiHostGroup& network = sequence.network;
  if (network.neighbours().size() == 1) return;
  const auto holder = [&](int rank) {
    return network.hosts().index_of(network.hosts().agent(rank, network.host()));
  };
  for (int first = 0, end = 0; first < network.size(); first = end) {
    std::vector<std::int64_t> counts(network.neighbours().size());
    Array own(nullptr, 0, out.type);
    bool has_far_part = false;
    for (; end < network.size() && (end == first || holder(end) > holder(end - 1)); ++end) {
      counts[holder(end)] = parts.counts[end];
      if (holder(end) == holder(network.rank())) own = parts.in(out, end);
      has_far_part |= !network.is_neighbour(end);
    }
    const std::size_t total = parts.offsets[end - 1] + parts.counts[end - 1] - parts.offsets[first];
    if (total == 0 || has_far_part != arrived) continue;
    sequence.on_host({collectives::all_gather, own, Parts::slice(out, parts.offsets[first], total)},
                     {counts, counts});
  }
}

/// A rank's part of a buffer in which all ranks' runs take turns, from its byte `start` on.
template <class Byte>
Runs<Byte> part_in_runs(Byte* buffer, int rank, int ranks, std::size_t run_bytes,
                        std::size_t start) {
  return {buffer + rank * run_bytes, run_bytes, ranks * run_bytes, start};
}

}  // namespace

Task in_waves(OpContext& context,
              const std::function<void(std::vector<Task>&, int to, int from)>& with) {
  const int rank = context.network.rank();
  const int ranks = context.network.size();
  for (int first = 1; first < ranks; first += wave_peers) {
    std::vector<Task> tasks;
    for (int step = first; step < std::min(first + wave_peers, ranks); ++step) {
      with(tasks, (rank + step) % ranks, (rank - step + ranks) % ranks);
    }
    co_await all(std::move(tasks));
  }
}

int peers_in_wave(const OpContext& context) {
  return std::min(context.network.size() - context.network.hosts().fewest(), wave_peers);
}

Task send_count(OpContext& context, int peer, std::int64_t count) {
  Transfers transfers;
  context.post_send(transfers, context.path(peer), &count, sizeof count);
  co_await context.complete(transfers);
}

Task receive_count(OpContext& context, int peer, std::int64_t& count) {
  Transfers transfers;
  context.post_receive(transfers, context.path(peer), &count, sizeof count);
  co_await context.complete(transfers);
}

Task expect_count(OpContext& context, int peer, std::int64_t expected) {
  std::int64_t count = 0;
  co_await receive_count(context, peer, count);
  const Fault fault = {
      .kind = FaultKind::mismatch, .peer = peer, .found = count, .expected = expected};
  if (count != expected) co_await context.report(fault);
}

void all_gather(Sequence& sequence, ConstArray x, Array out, const Parts& parts) {
  const MultiHostGroup& network = sequence.network;
  sequence.copy(parts.in(out, network.rank()).data, x.data, x.bytes());
  NetworkOp op = sequence.greeting_op(
      [=](OpContext& context) { return gather_at_agents(context, x, out, parts); });
  op.sends(x);
  for (int from = 0; from < network.size(); ++from) {
    if (hands_over(network.hosts(), from, network.rank())) op.receives(parts.in(out, from));
  }
  sequence.steps.start(0, std::move(op));
  // A call on this host that fails poisons its output, which must not be on its way to other hosts.
  const bool is_in_place = overlap(x, out);
  if (!is_in_place) gather_on_host(sequence, out, parts, false);
  sequence.steps.finish(0);
  if (is_in_place) gather_on_host(sequence, out, parts, false);
  gather_on_host(sequence, out, parts, true);
}

void broadcast(Sequence& sequence, Array x, int root) {
  const MultiHostGroup& network = sequence.network;
  const int agent = network.hosts().agent(root, network.host());
  NetworkOp op = sequence.greeting_op([=](OpContext& context) { return relay(context, x, root); });
  // A chain's links send what they receive, but it is too long for a mirror.
  if (agent == network.rank()) agent == root ? op.sends(x) : op.receives(x);
  sequence.run_op(std::move(op));
  if (network.neighbours().size() == 1) return;
  sequence.on_host({collectives::broadcast, x, x, Op::sum, network.hosts().index_of(agent)});
}

void all_to_all(Sequence& sequence, ConstArray x, const Parts& sent, Array out,
                const Parts& received, bool compares_counts) {
  const MultiHostGroup& network = sequence.network;
  NetworkOp op = sequence.greeting_op([=](OpContext& context) {
    return swap_parts(context, x, sent, out, received, compares_counts);
  });
  for (int peer = 0; peer < network.size(); ++peer) {
    if (network.is_neighbour(peer)) continue;
    op.sends(sent.in(x, peer));
    op.receives(received.in(out, peer));
  }
  sequence.steps.start(0, std::move(op));
  const ConstArray own = sent.in(x, network.rank());
  sequence.copy(received.in(out, network.rank()).data, own.data, own.bytes());
  if (network.neighbours().size() > 1) {
    const Parts local_sent = on_host(network, sent, x);
    const Parts local_received = on_host(network, received, out);
    sequence.on_host(
        {collectives::all_to_all, x, out},
        {local_sent.counts, local_received.counts, local_sent.offsets, local_received.offsets});
  }
  sequence.steps.finish(0);
}

void repack(Sequence& sequence, const Collective& collective, ConstArray x, Array out,
            std::size_t input_run, std::size_t output_run) {
  const int ranks = sequence.network.size();
  const Scratch& scratch = sequence.steps.scratch;
  const std::size_t element_bytes = size_of(x.type);
  const std::size_t part_count = out.count / ranks;
  const std::size_t slice_count = std::bit_floor(scratch.bytes / ranks) / element_bytes;
  std::size_t first = 0;
  do {
    const std::size_t count = std::min(slice_count, part_count - first);
    const std::size_t bytes = count * element_bytes;
    const Parts parts = Parts::equal(ranks, count);
    const Array gathered(scratch.gathered, count * ranks, x.type);
    std::vector<Move> packs;
    std::vector<Move> unpacks;
    for (int rank = 0; rank < ranks && count != 0; ++rank) {
      const std::size_t start = first * element_bytes;
      packs.push_back(
          {part_in_runs(Parts::bytes_of(x), rank, ranks, input_run * element_bytes, start),
           {scratch.packed + rank * bytes},
           bytes});
      unpacks.push_back(
          {{scratch.gathered + rank * bytes},
           part_in_runs(Parts::bytes_of(out), rank, ranks, output_run * element_bytes, start),
           bytes});
    }
    if (collective.input == Layout::whole) {
      all_gather(sequence, Parts::slice(x, first, count), gathered, parts);
    } else {
      sequence.steps.move(packs);
      all_to_all(sequence, {scratch.packed, gathered.count, x.type}, parts, gathered, parts);
    }
    sequence.steps.move(unpacks);
    first += count;
  } while (first < part_count);
}

}  // namespace kingpost::detail::multihost
