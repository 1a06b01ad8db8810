// How an errand reaches the buffers of a device that the host cannot address: through the dock.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "hosts/dock.hpp"
#include "hosts/task.hpp"
#include "net/messages.hpp"

namespace kingpost::detail::hosts {

/// The layout of a rank's pinned memory. The collectives' scratch follows it.
struct Pinned {
  static constexpr std::size_t bounce_bytes = std::size_t{32} << 10;
  static constexpr int crate_count = 16;

  alignas(4096) Dock dock;
  /// For each berth, so that no errand depends on a crate that another holds.
  alignas(4096) std::byte bounces[berth_count][bounce_bytes];
  std::byte crates[crate_count][net::payload_limit];
};

/// The pinned memory, as the proxy's errands share it.
class Harbour {
 public:
  /// `memory` begins with a Pinned.
  explicit Harbour(std::span<std::byte> memory);

  [[nodiscard]] Pinned& pinned() const { return *reinterpret_cast<Pinned*>(memory_.data()); }
  [[nodiscard]] bool holds(const void* address) const;
  /// Room for one piece, or null if all is taken.
  std::shared_ptr<std::byte[]> take_crate();

 private:
  std::span<std::byte> memory_;
  std::vector<std::byte*> free_crates_;
};

enum class Way : std::uint8_t { to_host, to_device, on_device };

class Ferry {
 public:
  Ferry(Harbour& shared, int berth)
      : harbour(shared),
        berth_(shared.pinned().dock.berths[berth]),
        bounce_(shared.pinned().bounces[berth]) {}

  Harbour& harbour;

  /// The host's end may be any memory.
  Task copy(Way way, std::byte* to, const std::byte* from, std::size_t bytes);
  /// Counts up with every order that has been carried out.
  [[nodiscard]] std::uint64_t progress() const { return load_acquire(&berth_.served); }

 private:
  Task order(std::byte* to, const std::byte* from, std::size_t bytes);

  Berth& berth_;
  std::byte* bounce_;
  bool bounce_is_taken_ = false;
};

}  // namespace kingpost::detail::hosts
