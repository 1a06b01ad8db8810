#include "engine/multihost/runner.hpp"

namespace kingpost::detail::multihost {
namespace {

constexpr std::chrono::milliseconds inspection_period(2);
/// Less than this fits any socket's buffer.
constexpr std::size_t lingering_bytes = std::size_t{16} << 10;

}  // namespace

void Runner::add(std::shared_ptr<const NetworkOp> op, int slot, std::optional<Staging> staging,
                 std::function<void()> on_success) {
  entries_.emplace_back(network_, buffers_, std::move(op), slot, std::move(staging),
                        std::move(on_success));
}

bool Runner::step() {
  const std::scoped_lock lock(network_.data.mutex);
  if (network_.data.is_shut()) return false;
  const Clock::time_point now = Clock::now();
  bool has_moved = false;
  bool collective_is_running = false;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const bool is_collective = entry->context.is_collective();
    const bool is_behind = is_collective && collective_is_running;
    if (is_behind && !entry->context.has_staging()) {
      ++entry;
    } else if (advance(*entry, now, is_behind)) {
      if (entry->context.bytes_sent() > lingering_bytes) network_.linger();
      if (entry->on_success) entry->on_success();
      entry = entries_.erase(entry);
      has_moved = true;
    } else {
      collective_is_running |= is_collective;
      has_moved |= entry->last_moved == now;
      ++entry;
    }
  }
  if (has_moved && !network_.detector.has_failed() && std::exchange(tells_wait_, false)) {
    network_.detector.set_wait({});
  }
  return (!entries_.empty() && network_.data.progress()) || has_moved;
}

bool Runner::advance(Entry& entry, Clock::time_point now, bool is_behind) {
  try {
    if (entry.context.poll()) return true;
    if (const std::uint64_t progress = entry.context.progress(); progress != entry.progress) {
      entry.progress = progress;
      entry.last_moved = entry.last_inspected = now;
    } else if (is_behind) {
      entry.last_moved = entry.last_inspected = now - Clock::duration(1);
    } else if (now - entry.last_inspected >= inspection_period) {
      inspect(entry, now);
    }
  } catch (const std::exception& error) {
    network_.fail(Failure::of_rank(Cause::threw, network_.rank(), {}, error.what()));
  }
  return false;
}

void Runner::inspect(Entry& entry, Clock::time_point now) {
  std::vector<int> awaited = entry.context.inspect(now - entry.last_moved);
  if (!awaited.empty()) {
    if (entry.last_inspected == entry.last_moved) ++stalls_;
    stalled_ns_ += (now - entry.last_inspected) / std::chrono::nanoseconds(1);
    network_.detector.set_wait(std::move(awaited));
    tells_wait_ = true;
  }
  entry.last_inspected = now;
}

void Runner::cancel() {
  // Peers must hear the verdict before their connections break. Halting this host's calls is left
  // to others, since it calls CUDA, which a kernel that waits for the proxy can hold up.
  static_cast<void>(network_.detector.verdict());
  const std::scoped_lock lock(network_.data.mutex);
  network_.data.shut();
  entries_.clear();
}

}  // namespace kingpost::detail::multihost
