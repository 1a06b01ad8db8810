#include "hosts/ferry.hpp"

#include <cstring>

namespace kingpost::detail::hosts {

Harbour::Harbour(std::span<std::byte> memory) : memory_(memory) {
  for (auto& crate : pinned().crates) free_crates_.push_back(crate);
}

bool Harbour::holds(const void* address) const {
  return address_of(address) - address_of(memory_.data()) < memory_.size();
}

std::shared_ptr<std::byte[]> Harbour::take_crate() {
  if (free_crates_.empty()) return nullptr;
  std::byte* const crate = free_crates_.back();
  free_crates_.pop_back();
  return {crate, [this](std::byte* used) { free_crates_.push_back(used); }};
}

Task Ferry::order(std::byte* to, const std::byte* from, std::size_t bytes) {
  co_await Until([&] { return load_relaxed(&berth_.ordered) - progress() < order_limit; });
  const std::uint64_t number = load_relaxed(&berth_.ordered);
  CopyOrder& entry = berth_.orders[number % order_limit];
  store_relaxed(&entry.to, address_of(to));
  store_relaxed(&entry.from, address_of(from));
  store_relaxed(&entry.bytes, bytes);
  store_release(&berth_.ordered, number + 1);
  co_await Until([&] { return progress() > number; });
}

Task Ferry::copy(Way way, std::byte* to, const std::byte* from, std::size_t bytes) {
  if (way == Way::on_device || harbour.holds(way == Way::to_host ? to : from)) {
    co_await order(to, from, bytes);
    co_return;
  }
  co_await Until([&] { return !std::exchange(bounce_is_taken_, true); });
  for (std::size_t offset = 0; offset < bytes; offset += Pinned::bounce_bytes) {
    const std::size_t length = std::min(Pinned::bounce_bytes, bytes - offset);
    if (way == Way::to_host) {
      co_await order(bounce_, from + offset, length);
      std::memcpy(to + offset, bounce_, length);
    } else {
      std::memcpy(bounce_, from + offset, length);
      co_await order(to + offset, bounce_, length);
    }
  }
  bounce_is_taken_ = false;
}

}  // namespace kingpost::detail::hosts
