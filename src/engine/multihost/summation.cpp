#include "engine/multihost/summation.hpp"

#include <algorithm>
#include <bit>

#include "base/rounding.hpp"

namespace kingpost::detail::multihost {

std::size_t shard_bytes(int sources) {
  constexpr std::size_t inbox_bytes = std::size_t{2} << 20;
  return std::min(std::bit_floor(inbox_bytes / sources), net::payload_limit);
}

Summation::Summation(OpContext& op, const Combiner& arithmetic, std::span<std::byte> device_inboxes,
                     std::size_t longest_bytes)
    : context(op), combiner(arithmetic), device_inboxes_(device_inboxes) {
  const int hosts = context.network.hosts().hosts();
  // Two ops run at once.
  strands_ = context.strands_for(longest_bytes, slot_count * (hosts - 1));
  const std::size_t room = device_inboxes.size() / strands_.count / std::max(hosts - 1, 2);
  strands_.piece_bytes = device_inboxes.empty()
                             ? shard_bytes(hosts)
                             : std::min(strands_.piece_bytes, std::bit_floor(room));
}

Summation::Inboxes Summation::inboxes(int strand, int number, std::size_t count) const {
  if (device_inboxes_.empty()) {
    const std::size_t room = round_up(combiner.partial_bytes(count), 64);
    return {context.borrow(number * room), room};
  }
  const std::size_t share = round_down(device_inboxes_.size() / strands_.count, sizeof(Quad));
  return {{std::shared_ptr<void>(), device_inboxes_.data() + strand * share}, strands_.piece_bytes};
}

Task Summation::send(const Path& path, ConstArray piece) const {
  if (device_inboxes_.empty()) return context.send_from_host(path, piece.data, piece.bytes());
  return context.send_piece(path, piece);
}

Task Summation::receive(const Path& path, Array piece) const {
  if (device_inboxes_.empty()) return context.receive_to_host(path, piece.data, piece.bytes());
  return context.receive_piece(path, piece);
}

Task Summation::add(Sum sum) const {
  if (sum.count == 0) co_return;
  const Terms terms = {sum.first, sum.own, static_cast<std::uint32_t>(sum.stride_bytes),
                       static_cast<std::uint16_t>(sum.terms),
                       static_cast<std::uint16_t>(sum.own_place)};
  if (!device_inboxes_.empty()) {
    const WorkOrder order = {
        .kind = WorkOrder::Kind::fold,
        .type = combiner.partial_type,
        .result_type = sum.is_last ? combiner.result_type : combiner.partial_type,
        .bytes = static_cast<std::uint32_t>(combiner.partial_bytes(sum.count)),
        .to = sum.to,
        .terms = terms,
        .reduction = combiner.reduction(sum.is_last)};
    co_await context.carry_out(order);
    co_return;
  }
  std::vector<const std::byte*> sources(sum.terms);
  for (int place = 0; place < sum.terms; ++place) sources[place] = terms.at(place);
  if (sum.is_last) {
    combiner.finish(sources, sum.first, sum.to, sum.count);
  } else {
    combiner.fold(sources, sum.to, sum.count);
  }
}

Task Summation::gather_and_finish(int strand, std::vector<Task> sends, const std::byte* own,
                                  std::byte* result, std::size_t count) const {
  const MultiHostGroup& network = context.network;
  const int hosts = network.hosts().hosts();
  const Inboxes boxes = inboxes(strand, hosts - 1, count);
  for (int box = 0; box < hosts - 1; ++box) {
    const int peer = network.hosts().agent(network.rank(), box + (box < network.host() ? 0 : 1));
    sends.push_back(
        receive(context.path(peer, strand), {boxes[box], count, combiner.partial_type}));
  }
  co_await all(std::move(sends));
  const Sum sum = {boxes[0], boxes.stride_bytes, hosts, own, network.host(), result, count, true};
  co_await add(sum);
}

}  // namespace kingpost::detail::multihost
