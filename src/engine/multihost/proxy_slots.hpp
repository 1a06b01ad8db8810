// How kernels hand ops to the proxy thread, in pinned memory.
//
// A kernel posts an op's number and a slot. The proxy runs the op, and puts into a ring the orders
// for whatever it needs of the device. The blocks that wait for the op carry them out, so the proxy
// never calls CUDA, which could hold it up behind those very blocks.
//
// Each block takes the ring's next number, and waits for that order. After the op the proxy adds an
// end for each block. So no block waits for another, and they need not be resident together.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/multihost/orders.hpp"
#include "kingpost/protocol/hold.hpp"
#include "kingpost/protocol/proxy_queue.hpp"

namespace kingpost::detail::multihost {

/// A collective's ops take two slots in turn, so that one chunk is on the data channel while the
/// next is prepared. They share the first one's ring.
inline constexpr int slot_count = 2;
/// Sends and receives take any slot from here on. The one between keeps room in the queue for a
/// collective's announcement.
inline constexpr int first_shared_slot = slot_count + 1;
inline constexpr int proxy_slot_count = 32;
inline constexpr int order_limit = 64;
inline constexpr std::size_t mirror_bytes = std::size_t{32} << 10;

KINGPOST_ANYWHERE constexpr int ring_of(int slot) { return slot < slot_count ? 0 : slot; }

struct OrderEntry {
  static constexpr int order_words = sizeof(WorkOrder) / sizeof(std::uint64_t);

  /// The proxy writes this line. The flag is one more than the order's number, above its kind.
  alignas(64) std::uint64_t flag;
  std::uint64_t order[order_words];
  /// One more than the number of the last order that was carried out here, and what that gave.
  alignas(64) std::uint64_t served;
  std::uint64_t result;
};
static_assert(sizeof(OrderEntry) == 128);

struct OpPost {
  alignas(64) std::uint64_t stage;
  /// Ops' numbers, or 0. The announcement comes first, and has no orders.
  std::uint64_t announcement;
  std::uint64_t op;
  std::uint64_t slot;
};

struct ProxySlots {
  /// A slot has one post at most that the proxy has yet to take, so no kernel waits for room.
  ProxyQueue<OpPost, proxy_slot_count> queue;
  /// Set by a call that began while another in its lane was running.
  alignas(64) std::uint64_t overlapped;
  OrderEntry rings[proxy_slot_count][order_limit];
  /// By ring: copies of a short op's buffers, which spare it all orders.
  alignas(4096) std::byte mirrors[proxy_slot_count][mirror_bytes];
};

/// On the device.
struct SlotState {
  std::uint64_t tickets;
  /// 1 while a call holds the slot.
  std::uint64_t taken[proxy_slot_count];
  /// By ring: the numbers that blocks have taken.
  std::uint64_t numbers[proxy_slot_count];
  /// By a call's first lane, from its first kernel to its last: 1, below its slot if it took one.
  std::uint64_t lanes[1 + 2 * max_job_ranks];
};

/// What a team's first threads tell the others.
struct ServerNews {
  std::uint64_t order[OrderEntry::order_words];
  std::uint64_t number;
  /// 0 if the wait failed.
  std::uint64_t flag;
};

struct ProxyHandle {
  ProxySlots* shared;
  SlotState* state;
  /// The two alarm words of this rank, on its host's communicator.
  std::uint64_t* alarms[2];
  /// How long a kernel waits for a proxy that shows no sign of life.
  std::uint64_t timeout_ns;
  /// This rank's, on the same communicator.
  FailureControl* control = nullptr;

  [[nodiscard]] KINGPOST_INLINE bool is_alarmed() const {
    return (load_relaxed(alarms[0]) | load_relaxed(alarms[1])) != 0;
  }

  /// Fails this rank's later steps, and holds the stream before any can write an output.
  KINGPOST_INLINE void raise_alarm() const {
    store_relaxed(alarms[0], 1);
    store_relaxed(alarms[1], 1);
    control->hold.wait();
  }

  /// For one thread. Returns false, with the alarm raised, unless `is_ready()` comes to hold.
  template <class Condition>
  KINGPOST_INLINE bool await(Condition is_ready) const {
    if (shared->queue.await(is_ready, timeout_ns) == ProxyWait::ready) return true;
    raise_alarm();
    return false;
  }

  /// For one thread, before a call's other steps. Returns whether the call may go on. Two in a lane
  /// would take each other's slots, which only a graph replay can bring about.
  [[nodiscard]] KINGPOST_INLINE bool begin_call(int lane) const {
    if (fetch_or(&state->lanes[lane], 1) != 0) {
      if (!is_alarmed()) store_release(&shared->overlapped, 1);
      raise_alarm();
      return false;
    }
    if (lane == 0) return true;
    int slot = first_shared_slot;
    const bool has_slot = await([&] {
      slot = slot + 1 < proxy_slot_count ? slot + 1 : first_shared_slot;
      return fetch_or(&state->taken[slot], 1) == 0;
    });
    if (!has_slot) return false;
    // Pairs with the release below, by the call that held the slot before.
    (void)load_acquire(&state->taken[slot]);
    store_relaxed(&state->lanes[lane], 2 * slot + 1);
    return true;
  }

  /// The one that a call took, which for a collective is 0.
  [[nodiscard]] KINGPOST_INLINE int slot_of(int lane) const {
    return lane == 0 ? 0 : static_cast<int>(load_relaxed(&state->lanes[lane]) / 2);
  }

  /// For one thread, after a call that has succeeded.
  KINGPOST_INLINE void end_call(int lane) const {
    if (lane != 0) store_release(&state->taken[slot_of(lane)], 0);
    store_relaxed(&state->lanes[lane], 0);
  }

  /// For one thread, after the op's input has been written.
  KINGPOST_INLINE void post(std::uint64_t announcement, std::uint64_t op, int slot) const {
    const std::uint64_t ticket = fetch_add(&state->tickets, 1);
    OpPost& entry = shared->queue.slot(ticket);
    store_relaxed(&entry.announcement, announcement);
    store_relaxed(&entry.op, op);
    store_relaxed(&entry.slot, slot);
    shared->queue.advance(ticket, SlotStage::posted);
  }

  /// For a whole team: has `server` carry out the orders of the lane's call until its oldest op has
  /// ended. Returns whether it has. If not, the proxy has let go of the buffers, or stands still.
  template <class Team, class Server>
  KINGPOST_INLINE bool serve(const Team& team, int lane, int ring, bool is_healthy,
                             ServerNews& news, const Server& server) const {
    for (;;) {
      if (team.thread() == 0) await_order(lane, ring, is_healthy, news);
      // Puts the acquire before every thread's accesses.
      team.sync();
      if (news.flag == 0) return false;
      const std::uint64_t number = news.number;
      OrderEntry& entry = shared->rings[ring][number % order_limit];
      if (static_cast<WorkOrder::Kind>(news.flag & 0xff) == WorkOrder::Kind::end) {
        if (team.thread() == 0) store_relaxed(&entry.served, number + 1);
        return true;
      }
      // One warp's loads of a line of host memory are one request.
      on_threads(team, OrderEntry::order_words,
                 [&](int word) { news.order[word] = load_relaxed(&entry.order[word]); });
      team.sync();
      const std::uint32_t result =
          server(team, load_value<WorkOrder>(reinterpret_cast<const std::byte*>(news.order)));
      // Puts every thread's accesses before the release.
      team.sync();
      if (team.thread() == 0) {
        store_relaxed(&entry.result, result);
        store_release(&entry.served, number + 1);
      }
    }
  }

 private:
  /// After a failure no order is taken, since its buffers may be gone.
  KINGPOST_INLINE void await_order(int lane, int ring, bool is_healthy, ServerNews& news) const {
    // A call that found the alarm before it began has posted nothing. It must not wait for the
    // proxy, which knows of no failure if the alarm is a suspension's.
    if (!is_healthy && load_relaxed(&state->lanes[lane]) == 0) {
      raise_alarm();
      news.flag = 0;
      return;
    }
    const std::uint64_t number = fetch_add(&state->numbers[ring], 1);
    const std::uint64_t* const word = &shared->rings[ring][number % order_limit].flag;
    std::uint64_t flag = 0;
    const bool has_come = await([&] {
      flag = load_acquire(word);
      return is_healthy && flag >> 8 == number + 1;
    });
    news.number = number;
    news.flag = has_come ? flag : 0;
  }
};

}  // namespace kingpost::detail::multihost
