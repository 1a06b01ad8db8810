// One array that all ranks share, cached where it is used.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "kingpost/array.hpp"

namespace kingpost {

namespace detail {
class RegionCache;
}

/// A region is fetched and invalidated in pieces of this size.
inline constexpr std::size_t granule_bytes = std::size_t{64} << 10;
inline constexpr std::size_t default_cache_bytes = std::size_t{256} << 20;

/// In granules, on this rank.
struct RegionStats {
  /// Read from the cache, and read from their homes.
  std::uint64_t hits = 0;
  std::uint64_t fetches = 0;
  /// Found out of date by an acquire.
  std::uint64_t invalidations = 0;
  /// Sent home with this rank's changes.
  std::uint64_t write_backs = 0;
};

/// From `Communicator::region`, zeroed. It has release consistency: a rank sees its own writes, and
/// those that another rank released before this one acquired. It may see others too. Ranks that
/// write different bytes of one granule lose nothing.
///
/// Offsets are in bytes, and arrays may be in host memory or on the communicator's device. The
/// functions run at once, not in a stream's order. One thread at a time may use a region and its
/// copies, which are the same region.
class CoherentRegion {
 public:
  [[nodiscard]] std::size_t bytes() const;
  /// The rank that keeps the granule with that byte. If it has died, closed or fallen silent,
  /// reading that granule throws PeerLost. Others can be read even after the communicator has
  /// failed.
  [[nodiscard]] int home(std::size_t offset) const;

  void read(Array out, std::size_t offset);
  void write(ConstArray x, std::size_t offset);

  void release();
  void acquire();
  /// The region's one lock. Ranks get it in the order in which they asked. `lock` acquires and
  /// `unlock` releases.
  void lock();
  void unlock();
  /// Collective. Releases, waits for all ranks, and acquires.
  void barrier();

  [[nodiscard]] RegionStats stats() const;

 private:
  friend class Communicator;
  explicit CoherentRegion(std::shared_ptr<detail::RegionCache> cache);

  std::shared_ptr<detail::RegionCache> cache_;
};

}  // namespace kingpost
