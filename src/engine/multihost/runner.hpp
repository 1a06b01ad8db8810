// Drives the data channel and the ops on it. A CPU's collective ops run one after another, so that
// their chunks stay in its cache. All others run side by side.
#pragma once

#include <atomic>
#include <functional>
#include <list>

#include "engine/multihost/network_op.hpp"

namespace kingpost::detail::multihost {

/// For one thread at a time.
class Runner {
 public:
  explicit Runner(MultiHostGroup& network) : network_(network) {}

  /// `on_success` runs within `step`.
  void add(std::shared_ptr<const NetworkOp> op, int slot, std::optional<Staging> staging,
           std::function<void()> on_success = nullptr);
  [[nodiscard]] bool is_idle() const { return entries_.empty(); }

  /// Returns whether anything happened.
  bool step();
  /// For a communicator that has failed. No op touches a buffer afterwards.
  void cancel();

  // Any thread may call these.

  [[nodiscard]] std::uint64_t stalls() const { return stalls_; }
  [[nodiscard]] Seconds stalled() const { return std::chrono::nanoseconds(stalled_ns_); }

 private:
  struct Entry {
    Entry(MultiHostGroup& network, BufferPool& buffers, std::shared_ptr<const NetworkOp> op,
          int slot, std::optional<Staging> staging, std::function<void()> callback)
        : context(network, buffers, std::move(op), slot, std::move(staging)),
          on_success(std::move(callback)) {}

    OpContext context;
    std::function<void()> on_success;
    std::uint64_t progress = ~std::uint64_t{0};
    Clock::time_point last_moved;
    /// Up to when its wait has been counted.
    Clock::time_point last_inspected;
  };

  /// An op that `is_behind` another of its collective does not count as standing still.
  bool advance(Entry& entry, Clock::time_point now, bool is_behind);
  void inspect(Entry& entry, Clock::time_point now);

  MultiHostGroup& network_;
  BufferPool buffers_;
  std::list<Entry> entries_;
  /// Whether the heartbeat tells of a wait.
  bool tells_wait_ = false;
  std::atomic<std::uint64_t> stalls_ = 0;
  std::atomic<std::uint64_t> stalled_ns_ = 0;
};

}  // namespace kingpost::detail::multihost
