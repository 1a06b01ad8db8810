// Collectives whose counts are known only when they run. Steps on a host are planned from counts,
// so these have none: every pair of ranks uses the data channel, also within a host.
#include <algorithm>
#include <cstring>
#include <limits>

#include "engine/multihost/calls.hpp"
#include "engine/multihost/summation.hpp"
#include "tuning/link_model.hpp"

namespace kingpost::detail::multihost {
namespace {

using Values = std::vector<std::int64_t>;

/// A list as a graph keeps it: its values, or where they will be.
struct List {
  explicit List(const Counts& counts)
      : values(host_values(counts).begin(), host_values(counts).end()),
        on_device(counts.is_on_device() ? counts.values() : ConstArray()) {}

  Values values;
  ConstArray on_device;
};

struct Side {
  FaultKind bad_count;
  FaultKind bad_offset;
  std::size_t capacity;
  Layout layout;
  List counts;
  List offsets;
};

struct Arguments {
  ConstArray x;
  Array out;
  Side send;
  Side receive;
  std::optional<Array> learned;
  std::optional<Combiner> combiner;
};

class Run {
 public:
  Run(OpContext& context, const Arguments& arguments)
      : context_(context),
        arguments_(arguments),
        rank_(context.network.rank()),
        ranks_(context.network.size()) {}

  Task run() {
    co_await read(arguments_.send, sent_);
    co_await locate(arguments_.send, sent_);
    co_await read(arguments_.receive, received_);
    if (!arguments_.learned) co_await locate(arguments_.receive, received_);
    co_await swap_counts();
    if (arguments_.learned) co_await accept_learned();
    co_await check_overlap();
    // GCC 12 destroys both arms of a conditional that is awaited directly.
    Task rest = arguments_.combiner ? reduce() : move_parts();
    co_await rest;
  }

 private:
  Task read(const List& list, Values& values) {
    values = list.values;
    if (list.on_device.count == 0) co_return;
    values.resize(ranks_);
    if (list.on_device.type == DataType::int64) {
      co_await context_.copy(CopyKind::to_host, values.data(), list.on_device.data,
                             list.on_device.bytes());
      co_return;
    }
    std::vector<std::int32_t> narrow(ranks_);
    co_await context_.copy(CopyKind::to_host, narrow.data(), list.on_device.data,
                           list.on_device.bytes());
    std::ranges::copy(narrow, values.begin());
  }

  Task read(const Side& side, Parts& parts) {
    co_await read(side.counts, parts.counts);
    co_await read(side.offsets, parts.offsets);
  }

  /// Nobody else has seen the lists, so nothing in them is taken on trust.
  Task locate(const Side& side, Parts& parts) {
    if (side.layout == Layout::whole) {
      parts = {Values(ranks_, parts.counts[rank_]), Values(ranks_, 0)};
    }
    const bool has_offsets = !parts.offsets.empty();
    const auto capacity = static_cast<std::int64_t>(side.capacity);
    for (int peer = 0; peer < ranks_; ++peer) {
      if (!has_offsets)
        parts.offsets.push_back(peer == 0 ? 0 : parts.offsets.back() + parts.counts[peer - 1]);
      const int named = side.layout == Layout::whole ? rank_ : peer;
      const std::int64_t room = has_offsets ? capacity : capacity - parts.offsets[peer];
      co_await check_range(side.bad_count, named, parts.counts[peer], room);
      co_await check_range(side.bad_offset, named, parts.offsets[peer],
                           capacity - parts.counts[peer]);
    }
  }

  Task check_range(FaultKind kind, int peer, std::int64_t value, std::int64_t limit) {
    if (value >= 0 && value <= limit) return all({});
    return context_.report({.kind = kind, .peer = peer, .found = value, .expected = limit});
  }

  Task swap_counts() {
    if (arguments_.learned) {
      received_.counts.assign(ranks_, sent_.counts[rank_]);
    } else if (sent_.counts[rank_] != received_.counts[rank_]) {
      const Fault fault = {.kind = FaultKind::mismatch,
                           .peer = rank_,
                           .found = sent_.counts[rank_],
                           .expected = received_.counts[rank_]};
      co_await context_.report(fault);
    }
    const std::function with = [&](std::vector<Task>& tasks, int to, int from) {
      tasks.push_back(send_count(context_, to, sent_.counts[to]));
      tasks.push_back(arguments_.learned ? receive_count(context_, from, received_.counts[from])
                                         : expect_count(context_, from, received_.counts[from]));
    };
    co_await in_waves(context_, with);
  }

  Task accept_learned() {
    co_await locate(arguments_.receive, received_);
    const Array list = arguments_.learned.value_or(Array());
    if (list.type == DataType::int64) {
      co_await context_.copy(CopyKind::to_device, list.data, received_.counts.data(), list.bytes());
      co_return;
    }
    std::vector<std::int32_t> narrow(ranks_);
    for (int peer = 0; peer < ranks_; ++peer) {
      co_await check_range(arguments_.receive.bad_count, peer, received_.counts[peer],
                           std::numeric_limits<std::int32_t>::max());
      narrow[peer] = static_cast<std::int32_t>(received_.counts[peer]);
    }
    co_await context_.copy(CopyKind::to_device, list.data, narrow.data(), list.bytes());
  }

  Task check_overlap() {
    const ConstArray own = sent_.in(arguments_.x, rank_);
    if (overlap(arguments_.x, arguments_.out) &&
        own.data != received_.in(arguments_.out, rank_).data) {
      return context_.report({FaultKind::buffers_overlap});
    }
    if (const auto pair =
            arguments_.receive.layout == Layout::parts ? received_.find_overlap() : std::nullopt) {
      return context_.report(
          {.kind = FaultKind::parts_overlap, .peer = pair->second, .found = pair->first});
    }
    return all({});
  }

  Task move_parts() {
    const ConstArray own = sent_.in(arguments_.x, rank_);
    co_await context_.copy(CopyKind::on_device, received_.in(arguments_.out, rank_).data, own.data,
                           own.bytes());
    const std::function with = [&](std::vector<Task>& tasks, int to, int from) {
      const ConstArray outgoing = sent_.in(arguments_.x, to);
      const Array incoming = received_.in(arguments_.out, from);
      const int peers = peers_in_wave(context_);
      if (outgoing.count != 0) tasks.push_back(context_.send(context_.path(to), outgoing, peers));
      if (incoming.count != 0)
        tasks.push_back(context_.receive(context_.path(from), incoming, peers));
    };
    co_await in_waves(context_, with);
  }

  Task reduce() {
    const PieceTask piece = [&](int strand, std::size_t first, std::size_t count) {
      return reduce_piece(strand, first, count);
    };
    co_await in_strands(std::ranges::max(sent_.counts), shard_bytes(ranks_) / sizeof(std::uint64_t),
                        net::strand_limit / 2, piece);
  }

  /// Sends the same piece of every part, and adds up that of this rank's.
  Task reduce_piece(int strand, std::size_t first, std::size_t most) {
    const Combiner& combiner = *arguments_.combiner;  // NOLINT(bugprone-unchecked-optional-access)
    const auto piece_of = [&](int peer) {
      const ConstArray part = sent_.in(arguments_.x, peer);
      return Parts::slice(part, first, std::min(most, part.count - std::min(first, part.count)));
    };
    // Each rank has room for its elements as they come, and for them as a partial result.
    const std::size_t room = round_up(combiner.partial_bytes(most), 64);
    const std::shared_ptr<std::byte[]> memory = context_.borrow(2 * room * ranks_);
    const auto inbox = [&](int peer) { return memory.get() + 2 * room * peer; };
    const ConstArray own = piece_of(rank_);
    Transfers transfers;
    for (int peer = 0; peer < ranks_; ++peer) {
      const ConstArray piece = piece_of(peer);
      if (peer != rank_ && own.count != 0)
        context_.post_receive(transfers, context_.path(peer, strand), inbox(peer), own.bytes());
      std::byte* const outbox = inbox(peer) + (peer == rank_ ? 0 : room);
      co_await context_.copy(CopyKind::to_host, outbox, piece.data, piece.bytes());
      if (peer != rank_ && piece.count != 0)
        context_.post_send(transfers, context_.path(peer, strand), outbox, piece.bytes());
    }
    co_await context_.complete(transfers);

    const HostMap& hosts = context_.network.hosts();
    std::vector<const std::byte*> by_host;
    for (int host = 0; host < hosts.hosts(); ++host) {
      std::vector<const std::byte*> by_rank;
      for (const int member : hosts.members(host)) {
        combiner.widen(inbox(member), inbox(member) + room, own.count);
        by_rank.push_back(inbox(member) + room);
      }
      combiner.fold(by_rank, inbox(hosts.members(host)[0]) + room, own.count);
      by_host.push_back(by_rank[0]);
    }
    combiner.finish(by_host, inbox(0) + room, inbox(0), own.count);
    co_await context_.copy(CopyKind::to_device, Parts::slice(arguments_.out, first, own.count).data,
                           inbox(0), own.bytes());
  }

  OpContext& context_;
  const Arguments& arguments_;
  int rank_;
  int ranks_;
  Parts sent_;
  Parts received_;
};

Task run_job(OpContext& context, const Arguments& arguments) {
  Run run(context, arguments);
  co_await run.run();
}

}  // namespace

void run_with_device_counts(Sequence& sequence, const Request& request) {
  const AllToAllCounts& lists = *request.counts;
  const Collective& collective = request.collective;
  Arguments arguments = {request.x,
                         request.out,
                         {FaultKind::bad_send_count, FaultKind::bad_send_offset, request.x.count,
                          collective.input, List(lists.send_counts), List(lists.send_offsets)},
                         {FaultKind::bad_recv_count, FaultKind::bad_recv_offset, request.out.count,
                          collective.output, List(lists.recv_counts), List(lists.recv_offsets)},
                         lists.recv_counts_out,
                         {}};
  if (collective.action == Action::reduce) {
    const DataType type = request.x.type;
    arguments.combiner.emplace(type, partial_type(type, Order::rank), request.op,
                               sequence.network.size());
  }
  sequence.run_op(sequence.greeting_op([arguments = std::move(arguments)](OpContext& context) {
    return run_job(context, arguments);
  }));
}

}  // namespace kingpost::detail::multihost
