// One-sided access to a window on any host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "kingpost/array.hpp"

namespace kingpost {

namespace detail {
struct RemoteState;
struct RemoteQueue;
}  // namespace detail

/// A RemoteWindow as a kernel sees it, for `device::Remote`: a plain value to pass as an argument.
/// It is valid while its RemoteWindow is alive. The members are not public API.
struct RemoteHandle {
  std::uint32_t version = 0;
  int rank = 0;
  int ranks = 0;
  /// On the device: each rank's address, or 0 if it is on another host, then each rank's size in
  /// bytes, and then the next ticket for the queue.
  std::uint64_t* table = nullptr;
  detail::RemoteQueue* queue = nullptr;
  std::uint64_t timeout_ns = 0;
};

/// From `Communicator::expose`. The target of an access makes no call, and checks its range.
///
/// Offsets are in bytes. A local array may be in host memory or on the communicator's device. These
/// functions run at once, not in a stream's order, and any thread may call them. One thread's
/// accesses to one peer take effect in the order made.
class RemoteWindow {
 public:
  /// The size of a rank's share.
  [[nodiscard]] std::size_t bytes(int peer) const;

  /// Returns when `x` may be changed. The bytes may still be on their way.
  void put(ConstArray x, int peer, std::size_t offset) const;
  /// A put, and then 1 is added to the peer's 64-bit word at `signal_offset`.
  void put_signal(ConstArray x, int peer, std::size_t offset, std::size_t signal_offset) const;
  /// Returns when `out` is filled.
  void get(Array out, int peer, std::size_t offset) const;
  /// Returns when this rank's earlier puts have been written on all peers.
  void flush() const;
  /// Waits until this rank's own 64-bit word at `offset` is at least `value`, and returns the word.
  std::uint64_t wait(std::size_t offset,
                     std::uint64_t value) const;  // NOLINT(modernize-use-nodiscard)

  // Atomic on a 64-bit word, with each other and with signals. Each returns the word's old value.
  // NOLINTBEGIN(modernize-use-nodiscard): they are also called for their effect.

  std::uint64_t fetch_add(int peer, std::size_t offset, std::uint64_t value) const;
  std::uint64_t exchange(int peer, std::size_t offset, std::uint64_t value) const;
  /// Stores `value` if the word is `expected`.
  std::uint64_t compare_exchange(int peer, std::size_t offset, std::uint64_t expected,
                                 std::uint64_t value) const;
  // NOLINTEND(modernize-use-nodiscard)

  /// The first call allocates, and starts a thread that serves the kernels, so make it before any
  /// kernel waits for this rank.
  [[nodiscard]] RemoteHandle handle() const;

 private:
  friend class Communicator;
  explicit RemoteWindow(std::shared_ptr<detail::RemoteState> state);

  std::shared_ptr<detail::RemoteState> state_;
};

}  // namespace kingpost
