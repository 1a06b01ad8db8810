#include "hosts/runner.hpp"

namespace kingpost::detail::hosts {
namespace {

using net::Clock;

constexpr std::chrono::milliseconds inspection_period(2);
/// Less than this fits any socket's buffer.
constexpr std::size_t lingering_bytes = std::size_t{16} << 10;

}  // namespace

void Runner::add(std::shared_ptr<const Errand> errand, std::optional<Ferry> ferry,
                 std::function<void()> on_success) {
  entries_.emplace_back(network_, std::move(errand), std::move(ferry), std::move(on_success));
}

bool Runner::step() {
  const std::scoped_lock lock(network_.wire.mutex);
  if (network_.wire.is_shut()) return false;
  const Clock::time_point now = Clock::now();
  bool has_moved = false;
  bool collective_is_running = false;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    const bool is_collective = entry->job.is_collective();
    if (is_collective && collective_is_running) {
      ++entry;
    } else if (advance(*entry, now)) {
      if (entry->job.bytes_sent() > lingering_bytes) network_.linger();
      entry->on_success();
      entry = entries_.erase(entry);
      has_moved = true;
    } else {
      collective_is_running |= is_collective;
      has_moved |= entry->last_moved == now;
      ++entry;
    }
  }
  if (has_moved && !network_.watch.has_failed() && std::exchange(tells_wait_, false)) {
    network_.watch.set_wait({});
  }
  return (!entries_.empty() && network_.wire.progress()) || has_moved;
}

bool Runner::advance(Entry& entry, Clock::time_point now) {
  try {
    if (entry.job.poll()) return true;
    if (const std::uint64_t progress = entry.job.progress(); progress != entry.progress) {
      entry.progress = progress;
      entry.last_moved = entry.last_inspected = now;
    } else if (now - entry.last_inspected >= inspection_period) {
      inspect(entry, now);
    }
  } catch (const std::exception& error) {
    const int rank = network_.rank;
    network_.watch.fail(
        {ErrorKind::other, {rank}, "", text("rank ", rank, " failed: ", error.what())});
  }
  return false;
}

void Runner::inspect(Entry& entry, Clock::time_point now) {
  std::vector<int> awaited = entry.job.inspect(now - entry.last_moved);
  if (!awaited.empty()) {
    if (entry.last_inspected == entry.last_moved) ++stalls_;
    stalled_ns_ += (now - entry.last_inspected) / std::chrono::nanoseconds(1);
    network_.watch.set_wait(std::move(awaited));
    tells_wait_ = true;
  }
  entry.last_inspected = now;
}

void Runner::cancel() {
  // Peers must hear the verdict before their connections break. Halting this host's calls is left
  // to others, since it calls CUDA, which a kernel that waits for the proxy can hold up.
  static_cast<void>(network_.watch.verdict());
  const std::scoped_lock lock(network_.wire.mutex);
  network_.wire.shut();
  entries_.clear();
}

}  // namespace kingpost::detail::hosts
