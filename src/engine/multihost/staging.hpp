// How an op reaches the buffers of a device that the host cannot address: by orders to the blocks
// that wait for it, through pinned memory.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <cstddef>
#include <memory>

#include "base/fixed_buffers.hpp"
#include "engine/multihost/proxy_slots.hpp"
#include "engine/multihost/task.hpp"

namespace kingpost::detail::multihost {

/// Shorter pieces gain less by packing than it takes. An op that moves less has no order but
/// copies.
inline constexpr std::size_t least_packed_piece_bytes = std::size_t{64} << 10;
static_assert(least_packed_piece_bytes > mirror_bytes);

/// The start of a rank's pinned memory.
struct Pinned {
  static constexpr std::size_t buffer_bytes = net::payload_limit + overread_bytes;

  alignas(4096) ProxySlots proxy;
  /// For pieces that got no buffer of their own. An op holds one only while its order is served. A
  /// collective's may wait for that, so sends and receives have the second.
  std::byte bounces[2][buffer_bytes];
};

/// After that come a short call's two buffers, and then those for pieces.
struct PinnedLayout {
  explicit PinnedLayout(std::size_t scratch)
      : scratch_bytes(scratch),
        short_bytes(std::min(scratch, std::size_t{512} << 10)),
        buffers(std::min<std::size_t>(3 * scratch / net::payload_limit, 48)) {}

  std::size_t scratch_bytes;
  std::size_t short_bytes;
  std::size_t buffers;

  [[nodiscard]] std::size_t offset_of(std::size_t buffer) const {
    return sizeof(Pinned) + 2 * short_bytes + buffer * Pinned::buffer_bytes;
  }
  [[nodiscard]] std::size_t bytes() const { return offset_of(buffers); }
};

/// The pinned memory, as the proxy's ops share it.
class PinnedPool {
  friend class Staging;

 public:
  /// `memory` is zeroed. If it `lends_half`, those buffers are for arrivals.
  PinnedPool(std::byte* memory, const PinnedLayout& layout, bool lends_half);

  [[nodiscard]] Pinned& pinned() const { return *reinterpret_cast<Pinned*>(memory_); }
  [[nodiscard]] bool holds(const void* address) const;

  /// Each has room for one piece.
  FixedBuffers for_ops;
  /// Pieces that nobody has asked for yet may take all of these.
  FixedBuffers for_arrivals;

 private:
  /// The proxy's end of a ring of orders.
  struct Ring {
    std::uint64_t next_number = 0;
    /// The entries whose results have yet to be read.
    std::bitset<order_limit> held;
    std::uint64_t ops_begun = 0;
    std::uint64_t ops_ended = 0;
  };

  std::byte* memory_;
  std::size_t bytes_;
  std::array<Ring, proxy_slot_count> rings_;
  std::array<bool, 2> bounce_is_taken_ = {};
};

enum class CopyKind : std::uint8_t { to_host, to_device, on_device };

/// One op's. They must be made in the order of the posts.
class Staging {
 public:
  Staging(PinnedPool& shared, int slot, bool may_pack);

  PinnedPool& pool;
  bool packs;

  [[nodiscard]] std::byte* mirror() const { return pool.pinned().proxy.mirrors[ring_]; }
  /// Counts up with every order that has been carried out.
  [[nodiscard]] std::uint64_t progress() const { return orders_served_; }

  // The host's end may be any memory.

  Task copy(CopyKind kind, std::byte* to, const std::byte* from, std::size_t bytes);
  /// One piece. The order's `bytes` becomes what it wrote.
  Task to_host(WorkOrder& order);
  /// One piece, which has `host_bytes`.
  Task to_device(WorkOrder order, std::size_t host_bytes);
  /// With nothing but the device's memory, or pinned memory.
  Task carry_out(WorkOrder& order);

  /// Lets the `blocks` go that wait for this op, after those of the ring's earlier ops.
  Task end(int blocks);

 private:
  [[nodiscard]] OrderEntry& entry(std::uint64_t number) const;
  [[nodiscard]] bool has_room() const;
  std::uint64_t put(const WorkOrder& order);
  Task take_bounce();
  [[nodiscard]] bool& bounce_is_taken() const { return pool.bounce_is_taken_[ring_ == 0 ? 0 : 1]; }
  [[nodiscard]] std::byte* bounce() const { return pool.pinned().bounces[ring_ == 0 ? 0 : 1]; }

  int ring_;
  PinnedPool::Ring& state_;
  std::uint64_t turn_;
  std::uint64_t orders_served_ = 0;
};

}  // namespace kingpost::detail::multihost
