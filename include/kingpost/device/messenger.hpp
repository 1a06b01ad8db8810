// One-sided access to windows, and signals on channels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/detail/team.hpp"
#include "kingpost/device/mover.hpp"
#include "kingpost/protocol/signals.hpp"

namespace kingpost::detail {

/// Why this rank's wait on a channel failed.
KINGPOST_COLD device::Status failure_status(const Workspace& workspace) {
  const BoardEntry& entry = workspace.board->entries[workspace.rank];
  if (load_acquire(&entry.faulted) == 0) return device::Status::failed;
  switch (entry.fault.kind) {
    case FaultKind::timeout:
      return device::Status::timeout;
    case FaultKind::lost:
      return device::Status::peer_lost;
    case FaultKind::mismatch:
      return device::Status::mismatch;
    default:
      return device::Status::failed;
  }
}

/// Says in one line what overload resolution would say in many.
template <class T, class Source>
KINGPOST_INLINE const T* same_type(const Source* from) {
  static_assert(std::is_same_v<const T, const Source>,
                "kingpost: from and to must have the same element type");
  return reinterpret_cast<const T*>(from);
}

/// The part of a Port that deals with one peer at a time. A peer may be this rank.
///
/// For each channel and peer, one team at a time may signal, and one at a time may wait.
template <class Team, class Atom>
class Messenger : public device::Mover<Team, Atom> {
  using Status = device::Status;
  using Tile = device::Tile;
  template <class T>
  using WindowPointer = device::WindowPointer<T>;

 public:
  template <class... Scratch>
  KINGPOST_INLINE Messenger(const device::Handle& handle, const Team& team, Scratch&... scratch)
      : device::Mover<Team, Atom>(team, scratch...), map_(handle.map) {
    this->require(handle.version == device::handle_version, Status::bad_handle);
  }

  [[nodiscard]] KINGPOST_INLINE int rank() const { return map_.rank; }
  [[nodiscard]] KINGPOST_INLINE int size() const { return map_.size; }
  [[nodiscard]] KINGPOST_INLINE int channels() const { return map_.channels; }

  /// Where this rank can load and store `count` elements of `peer`'s share. Null if there is no
  /// such peer, or they do not all lie in the window. Any thread may call it alone, and no error
  /// sticks.
  template <class T>
  [[nodiscard]] KINGPOST_INLINE T* address(int peer, WindowPointer<T> pointer,
                                           std::size_t count = 1) const {
    const WindowHandle window = pointer.window();
    if (peer < 0 || peer >= size() || window.ranks != size()) return nullptr;
    const std::size_t capacity = window.table[window.ranks + peer] / sizeof(T);
    if (pointer.index() > capacity || count > capacity - pointer.index()) return nullptr;
    return reinterpret_cast<T*>(reinterpret<std::byte*>(window.table[peer])) + pointer.index();
  }

  /// Writes a count of elements, or a Tile, to `peer`. It may read them after a later signal.
  template <class T, class Source, class Shape>
  KINGPOST_INLINE Status put(int peer, WindowPointer<T> to, const Source* from, Shape shape) {
    T* const remote = reach(peer, to, destination_span(shape));
    return remote == nullptr ? this->status() : this->copy(remote, same_type<T>(from), shape);
  }

  /// Reads them from `peer`, which must have signalled that they are ready.
  template <class T, class Source, class Shape>
  KINGPOST_INLINE Status get(int peer, T* to, WindowPointer<Source> from, Shape shape) {
    const Source* const remote = reach(peer, from, source_span(shape));
    return remote == nullptr ? this->status() : this->copy(to, same_type<T>(remote), shape);
  }

  /// to = op over every rank's share of `from`, in rank order.
  template <class T, class Source, class Operator = device::Sum>
    requires std::is_same_v<const T, const Source>
  KINGPOST_INLINE Status reduce(T* to, WindowPointer<Source> from, std::size_t count,
                                Operator op = {}) {
    KINGPOST_NO_UNROLL
    for (int peer = 0; peer < size(); ++peer) reach(peer, from, count);
    return this->fold(
        to,
        {reinterpret_cast<const std::byte* const*>(from.window().table), from.index() * sizeof(T)},
        true, size(), count, op);
  }
  using device::Mover<Team, Atom>::reduce;

  /// The wait that takes this signal sees all that the team has written, anywhere. It waits for no
  /// peer.
  KINGPOST_INLINE Status signal(int peer, int channel) {
    if (!admits(peer, channel)) return this->status();
    this->team().sync();
    return settle(channel,
                  this->team().thread() != 0 || post_signal(map_, peer, channel, user_signal));
  }

  template <class T, class Source>
  KINGPOST_INLINE Status put_signal(int peer, int channel, WindowPointer<T> to, const Source* from,
                                    std::size_t count) {
    if (admits(peer, channel)) put(peer, to, from, count);
    return signal(peer, channel);
  }

  /// Sends a tile, whose arrival is `peer`'s next signal on the channel. It does not wait for the
  /// peer, and `from` may be reused when it returns.
  template <class T, class Source>
  KINGPOST_INLINE Status start(int peer, int channel, WindowPointer<T> to, const Source* from,
                               const Tile& tile) {
    if (admits(peer, channel)) put(peer, to, from, tile);
    return signal(peer, channel);
  }

  /// Takes `peer`'s next signal on the channel, or returns `pending`. A loop around it has no
  /// deadline: call `wait` once there is nothing else to do.
  [[nodiscard]] KINGPOST_INLINE Status test(int peer, int channel) {
    if (!admits(peer, channel)) return this->status();
    const bool leads = this->team().thread() == 0;
    // The barrier puts the leader's acquire before every thread's accesses.
    if (this->team().all(!leads ||
                         (!is_alarmed(map_) && take_signal(map_, peer, channel, user_signal)))) {
      return Status::ok;
    }
    return this->team().all(!leads || !is_alarmed(map_)) ? Status::pending : fail(channel);
  }

  /// Takes it when it comes, or fails the communicator at its timeout.
  [[nodiscard]] KINGPOST_INLINE Status wait(int peer, int channel) {
    if (!admits(peer, channel)) return this->status();
    return settle(channel,
                  this->team().thread() != 0 || await_signal(map_, peer, channel, user_signal));
  }

  /// Returns once a team of every rank has called it on this channel, and sees all that they wrote
  /// before. It leaves the channel's signals alone.
  [[nodiscard]] KINGPOST_INLINE Status barrier(int channel) {
    if (!admits(0, channel)) return this->status();
    const auto on_each_peer = [&](auto visit) {
      return on_first_threads(this->team(), size() - 1,
                              [&](int index) { return visit(wrap(rank() + index + 1, size())); });
    };
    this->team().sync();
    return settle(channel, on_each_peer([&](int peer) {
                             return post_signal(map_, peer, channel, barrier_signal);
                           }) &&
                               on_each_peer([&](int peer) {
                                 return await_signal(map_, peer, channel, barrier_signal);
                               }));
  }

 protected:
  [[nodiscard]] KINGPOST_INLINE const ChannelMap& map() const { return map_; }

  KINGPOST_INLINE bool admits(int peer, int channel) {
    return this->require(peer >= 0 && peer < size(), Status::bad_peer) &&
           this->require(channel >= 0 && channel < channels(), Status::bad_channel);
  }

  template <class T>
  KINGPOST_INLINE T* reach(int peer, WindowPointer<T> pointer, std::size_t count) {
    if (!this->require(peer >= 0 && peer < size(), Status::bad_peer)) return nullptr;
    T* const found = address(peer, pointer, count);
    this->require(found != nullptr, Status::out_of_range);
    return found;
  }

  /// For the whole team, once a wait has found the communicator failed.
  KINGPOST_INLINE Status fail(int channel) {
    if (this->team().thread() == 0) {
      store_relaxed(map_.even_alarm, 1);
      store_relaxed(map_.odd_alarm, 1);
    }
    this->require(false, failure_status(map_.workspaces[channel]));
    return this->status();
  }

 private:
  /// The barrier puts what single threads have acquired or counted before every thread's accesses.
  KINGPOST_INLINE Status settle(int channel, bool succeeded) {
    return this->team().all(succeeded) ? Status::ok : fail(channel);
  }

  KINGPOST_INLINE static std::size_t destination_span(std::size_t count) { return count; }
  KINGPOST_INLINE static std::size_t source_span(std::size_t count) { return count; }
  KINGPOST_INLINE static std::size_t destination_span(const Tile& tile) {
    return span_of(tile, tile.to_pitch);
  }
  KINGPOST_INLINE static std::size_t source_span(const Tile& tile) {
    return span_of(tile, tile.from_pitch);
  }

  ChannelMap map_;
};

}  // namespace kingpost::detail
