// The atom that fetches into shared memory with cp.async, for sm_80 and later. Loads in flight
// hold no registers.
#pragma once

#include "kingpost/atom/async_copy.cuh"
#include "kingpost/atom/shared_tile.cuh"
#include "kingpost/atom/tiled.cuh"

namespace kingpost::detail {

/// Each lane reads back only the vectors that it fetched, so the warp needs no barrier.
class CpAsyncMechanism {
 public:
  static constexpr std::uint32_t scratch_bytes = SharedTile::bytes;
  static constexpr int batch_rows = SharedTile::rows;
  static constexpr std::uint32_t copy_tile_bytes = SharedTile::bytes;

  KINGPOST_INLINE explicit CpAsyncMechanism(std::byte* scratch) : tile_(scratch) {}

  template <int Slots, int Rows>
  class Batch {
    static_assert(Slots * Rows <= SharedTile::rows);

   public:
    KINGPOST_INLINE Batch(CpAsyncMechanism& mechanism, std::uint32_t bytes)
        : tile_(mechanism.tile_), rows_(lane_rows(bytes)) {}

    KINGPOST_INLINE void fetch(int slot, const std::byte* source) const {
      source = lane_vector(source);
      KINGPOST_UNROLL
      for (int row = 0; row < Rows; ++row) {
        if (row < rows_)
          fetch_vector(tile_.lane_address(slot * Rows + row), source + row_offset(row));
      }
    }

    KINGPOST_INLINE static void wait() { await_vectors(); }

    [[nodiscard]] KINGPOST_INLINE Vector get(int slot, int row) const {
      return tile_.get(slot * Rows + row);
    }

   private:
    SharedTile tile_;
    int rows_;
  };

  KINGPOST_INLINE void copy(const std::byte* source, std::byte* destination, std::uint32_t bytes) {
    copy_through_batch<SharedTile::rows>(*this, source, destination, bytes);
  }

  KINGPOST_INLINE static void begin() {}
  KINGPOST_INLINE static void drain() {}

 private:
  SharedTile tile_;
};

using CpAsyncAtom = TiledAtom<CpAsyncMechanism>;

}  // namespace kingpost::detail
