#include "engine/multihost/staging.hpp"

#include <cstring>

namespace kingpost::detail::multihost {

PinnedPool::PinnedPool(std::byte* memory, const PinnedLayout& layout, bool lends_half)
    : memory_(memory), bytes_(layout.bytes()) {
  const std::size_t lent = lends_half ? layout.buffers / 2 : 0;
  for_arrivals = {memory + layout.offset_of(0), Pinned::buffer_bytes, lent};
  for_ops = {memory + layout.offset_of(lent), Pinned::buffer_bytes, layout.buffers - lent};
}

bool PinnedPool::holds(const void* address) const {
  return address_of(address) - address_of(memory_) < bytes_;
}

Staging::Staging(PinnedPool& shared, int slot, bool may_pack)
    : pool(shared),
      packs(may_pack),
      ring_(ring_of(slot)),
      state_(shared.rings_[ring_]),
      turn_(state_.ops_begun++) {}

OrderEntry& Staging::entry(std::uint64_t number) const {
  return pool.pinned().proxy.rings[ring_][number % order_limit];
}

bool Staging::has_room() const {
  const std::uint64_t number = state_.next_number;
  return !state_.held[number % order_limit] &&
         load_acquire(&entry(number).served) + order_limit > number;
}

std::uint64_t Staging::put(const WorkOrder& order) {
  const std::uint64_t number = state_.next_number++;
  std::memcpy(entry(number).order, &order, sizeof order);
  store_release(&entry(number).flag, (number + 1) << 8 | static_cast<std::uint64_t>(order.kind));
  return number;
}

Task Staging::carry_out(WorkOrder& order) {
  co_await Until([&] { return has_room(); });
  const std::uint64_t number = put(order);
  state_.held[number % order_limit] = true;
  co_await Until([&] { return load_acquire(&entry(number).served) > number; });
  order.bytes = static_cast<std::uint32_t>(load_relaxed(&entry(number).result));
  state_.held[number % order_limit] = false;
  ++orders_served_;
}

Task Staging::end(int blocks) {
  co_await Until([&] {
    for (; blocks != 0 && state_.ops_ended == turn_ && has_room(); --blocks) put({});
    return blocks == 0;
  });
  ++state_.ops_ended;
}

Task Staging::take_bounce() {
  // An op whose blocks have yet to start would keep it from those that hold their SMs.
  WorkOrder nothing = {WorkOrder::Kind::copy};
  if (ring_ != 0 && orders_served_ == 0) co_await carry_out(nothing);
  co_await Until([&] { return !std::exchange(bounce_is_taken(), true); });
}

Task Staging::to_host(WorkOrder& order) {
  if (pool.holds(order.to)) {
    co_await carry_out(order);
    co_return;
  }
  co_await take_bounce();
  std::byte* const to = std::exchange(order.to, bounce());
  co_await carry_out(order);
  std::memcpy(to, bounce(), order.bytes);
  bounce_is_taken() = false;
}

Task Staging::to_device(WorkOrder order, std::size_t host_bytes) {
  if (pool.holds(order.from)) {
    co_await carry_out(order);
    co_return;
  }
  co_await take_bounce();
  std::memcpy(bounce(), std::exchange(order.from, bounce()), host_bytes);
  co_await carry_out(order);
  bounce_is_taken() = false;
}

Task Staging::copy(CopyKind kind, std::byte* to, const std::byte* from, std::size_t bytes) {
  const std::size_t most = kind == CopyKind::on_device ? std::size_t{1} << 30 : net::payload_limit;
  for (std::size_t offset = 0; offset < bytes; offset += most) {
    WorkOrder order = {.kind = WorkOrder::Kind::copy,
                       .bytes = static_cast<std::uint32_t>(std::min(most, bytes - offset)),
                       .to = to + offset,
                       .from = from + offset};
    if (kind == CopyKind::to_host) co_await to_host(order);
    if (kind == CopyKind::to_device) co_await to_device(order, order.bytes);
    if (kind == CopyKind::on_device) co_await carry_out(order);
  }
}

}  // namespace kingpost::detail::multihost
