#include "engine/multihost/sequence.hpp"

#include <map>

#include "engine/multihost/calls.hpp"

namespace kingpost::detail::multihost {
namespace {

/// With equal counts: where a buffer of this layout has `count` elements for each of its partners.
template <class IsPartner>
Parts parts_in(Layout layout, int ranks, std::size_t count, IsPartner is_partner) {
  Parts parts = Parts::equal(ranks, count);
  for (int peer = 0; peer < ranks; ++peer) {
    if (!is_partner(peer)) parts.counts[peer] = 0;
    if (layout == Layout::whole) parts.offsets[peer] = 0;
  }
  return parts;
}

/// The messages to or from one peer, in order.
using Queue = std::vector<Array>;
using Queues = std::map<std::pair<int, bool>, Queue>;

Task run_queue(OpContext& context, int peer, bool receives, const Queue& queue) {
  for (const Array& message : queue) {
    const Path path = {
        peer, net::first_message_lane, {.count = message.count, .type = message.type}};
    if (receives) {
      co_await context.receive(path, message, 1);
    } else {
      co_await context.send(path, message, 1);
    }
  }
}

Task run_queues(OpContext& context, const Queues& queues) {
  std::vector<Task> tasks;
  for (const auto& [link, queue] : queues)
    tasks.push_back(run_queue(context, link.first, link.second, queue));
  return all(std::move(tasks));
}

}  // namespace

bool has_device_counts(const Request& request) {
  const AllToAllCounts* const lists = request.counts;
  return lists != nullptr &&
         (lists->recv_counts_out || lists->send_counts.is_on_device() ||
          lists->recv_counts.is_on_device() || lists->send_offsets.is_on_device() ||
          lists->recv_offsets.is_on_device());
}

void Sequence::run(const Request& request) {
  if (has_device_counts(request)) return run_with_device_counts(*this, request);
  const Collective& collective = request.collective;
  const AllToAllCounts* const lists = request.counts;
  const ConstArray x = request.x;
  const Array out = request.out;
  const int rank = network.rank();
  const std::size_t count = request.count(rank, network.size());
  if (lists == nullptr && count == 0) {
    return run_op(greeting_op([](OpContext& /*context*/) { return all({}); }));
  }

  const auto sent = [&] {
    if (lists != nullptr)
      return Parts::of(host_values(lists->send_counts), host_values(lists->send_offsets));
    return parts_in(collective.input, network.size(), count,
                    [&](int peer) { return request.sends(rank) && request.receives(peer); });
  };
  const auto received = [&] {
    if (lists != nullptr)
      return Parts::of(host_values(lists->recv_counts), host_values(lists->recv_offsets));
    return parts_in(collective.output, network.size(), count,
                    [&](int peer) { return request.sends(peer) && request.receives(rank); });
  };
  const bool from_whole = collective.input == Layout::whole;
  const bool to_whole = collective.output == Layout::whole;
  if (collective.action == Action::reduce && from_whole) {
    all_reduce(*this, x, out, request.op,
               collective.root == Root::receives ? std::optional(request.root) : std::nullopt);
  } else if (collective.action == Action::reduce) {
    reduce_scatter(*this, x, sent(), out, request.op);
  } else if (from_whole && to_whole) {
    // One of the two is the user's mutable array.
    broadcast(*this, x.count != 0 ? Array(const_cast<void*>(x.data), x.count, x.type) : out,
              request.root);
  } else if (from_whole && collective.root == Root::none) {
    all_gather(*this, x, out, received());
  } else if (!from_whole && !to_whole && lists == nullptr && x.data == out.data) {
    repack(*this, collective, x, out, count, count);
  } else {
    all_to_all(*this, x, sent(), out, received(), lists != nullptr);
  }
}

void Sequence::run(const std::vector<PeerMessage>& messages) {
  Queues remote;
  std::vector<PeerMessage> nearby;
  std::vector<NamedBuffer> nearby_buffers;
  for (std::size_t i = 0; i < messages.size(); ++i) {
    const auto& [receiving, peer, array] = messages[i];
    if (network.is_neighbour(peer)) {
      nearby.push_back({receiving, network.hosts().index_of(peer), array});
      nearby_buffers.push_back(head.buffers[i]);
    } else {
      remote[{peer, receiving}].emplace_back(messages[i].data(), array.count, array.type);
    }
  }
  NearbyMessages run_nearby;
  if (!nearby.empty()) {
    run_nearby = [&](Stream stream, const Companion* companion) {
      local_.run(
          nearby,
          {Operation::exchange, head.type, head.bytes, nearby_buffers, stream, head.max_blocks},
          companion);
    };
  }
  if (!remote.empty()) {
    NetworkOp exchange = op([remote](OpContext& context) { return run_queues(context, remote); });
    for (const auto& [link, queue] : remote) {
      for (const Array& message : queue)
        link.second ? exchange.receives(message) : exchange.sends(message);
    }
    steps.exchange(std::move(exchange), run_nearby);
  } else if (run_nearby) {
    run_nearby(head.stream, nullptr);
  }
}

void Sequence::on_host(Request request) const {
  request.drop_unused(local_.members().rank());
  local().run(request,
              RequestBuffers(request).head(request, head.stream, head.max_blocks, head.order));
}

NetworkOp Sequence::op(std::function<Task(OpContext&)> work) const {
  NetworkOp made = {head.operation, std::move(work)};
  for (const NamedBuffer& buffer : head.buffers) made.device_bytes += buffer.bytes;
  return made;
}

NetworkOp Sequence::greeting_op(std::function<Task(OpContext&)> work) {
  if (std::exchange(has_greeted_, true)) return op(std::move(work));
  return op([work = std::move(work)](OpContext& context) {
    return with_greetings(context, work(context));
  });
}

void Sequence::run_op(NetworkOp op) const {
  steps.start(0, std::move(op));
  steps.finish(0);
}

void Sequence::copy(void* to, const void* from, std::size_t bytes) const {
  if (to == from) return;
  const Move move = {{static_cast<const std::byte*>(from)}, {static_cast<std::byte*>(to)}, bytes};
  steps.move({&move, 1});
}

}  // namespace kingpost::detail::multihost
