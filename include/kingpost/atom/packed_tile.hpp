// A tile is 1,024 floats in a warp's registers, on their way between plain and packed memory.
//
// One of bfloat16 is a block. One of float32 is two: the upper halves, which are like bfloat16, and
// the lower halves. There the lowest byte is coded, since it is zero in most sums of bfloat16.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/packed_block.hpp"
#include "kingpost/atom/strided.hpp"
#include "kingpost/types.hpp"

namespace kingpost::detail {

/// The blocks in a tile, or 0 for a type that is not packed.
KINGPOST_ANYWHERE constexpr int blocks_in_tile(DataType type) {
  return type == DataType::bfloat16 ? 1 : type == DataType::float32 ? 2 : 0;
}

template <int Blocks>
struct PackedTile {
  static constexpr std::uint32_t bytes = Blocks * PackedBlock::plain_bytes;

  /// Each has the next 2 KiB of the plain tile.
  BlockWords parts[Blocks];

  /// Turns the parts into the blocks, and back.
  KINGPOST_INLINE void transpose() {
    if constexpr (Blocks == 2) {
      for (int own = 0; own < lanes_of_thread; ++own) {
        KINGPOST_UNROLL
        for (int i = 0; i < 16; ++i) {
          const std::uint32_t first = parts[0].lanes[own][i];
          const std::uint32_t second = parts[1].lanes[own][i];
          parts[0].lanes[own][i] = pick_bytes(first, second, 0x3276);
          parts[1].lanes[own][i] = pick_bytes(first, second, 0x1054);
        }
      }
    }
  }
};

/// Moves tiles for a whole warp, through its scratch of `PackedBlock::room_bytes`.
class TileMover {
 public:
  /// A packed block is read and written in whole units, which PCIe moves best.
  static constexpr std::uint32_t unit_bytes = 64;

  KINGPOST_INLINE explicit TileMover(std::byte* scratch) : scratch_(scratch) {}

  /// At any alignment. What the tile has beyond `bytes` means nothing.
  template <int Blocks>
  KINGPOST_INLINE void load(PackedTile<Blocks>& tile, const std::byte* from,
                            std::uint32_t bytes) const {
    KINGPOST_UNROLL
    for (int part = 0; part < Blocks; ++part) {
      const std::byte* rows = from + part * std::size_t{PackedBlock::plain_bytes};
      if (!is_regular<Blocks>(from, bytes)) {
        copy_ragged_part(rows, scratch_, bytes, part);
        rows = scratch_;
      }
      load_plain(tile.parts[part], rows);
    }
  }

  template <int Blocks>
  KINGPOST_INLINE void store(const PackedTile<Blocks>& tile, std::byte* to,
                             std::uint32_t bytes) const {
    const bool is_direct = is_regular<Blocks>(to, bytes);
    KINGPOST_UNROLL
    for (int part = 0; part < Blocks; ++part) {
      std::byte* const rows = to + part * std::size_t{PackedBlock::plain_bytes};
      sync_warp();
      store_plain(tile.parts[part], is_direct ? rows : scratch_);
      if (!is_direct) copy_ragged_part(scratch_, rows, bytes, part);
    }
  }

  /// Writes each block to `place(block, its bytes)`, unless that is null.
  template <int Blocks, class Place>
  KINGPOST_INLINE void pack(PackedTile<Blocks> tile, Place place) {
    tile.transpose();
    KINGPOST_UNROLL
    for (int block = 0; block < Blocks; ++block) {
      const std::uint32_t bytes = encode(tile.parts[block], block);
      // What rounds the block up must not tell of other data.
      for (std::uint32_t i = bytes + lane(); i < in_units(bytes); i += warp_width) scratch_[i] = {};
      sync_warp();
      if (std::byte* const to = place(block, bytes)) copy_range(scratch_, to, 0, bytes);
    }
  }

  /// Reads each block at `place(block)`, and may read up to `room_bytes` there.
  template <int Blocks, class Place>
  KINGPOST_INLINE void unpack(PackedTile<Blocks>& tile, Place place) {
    KINGPOST_UNROLL
    for (int block = 0; block < Blocks; ++block) {
      const std::byte* const from = place(block);
      // Only a block's start tells its size. One round trip is enough if it is like the last.
      std::uint32_t& expected = expected_bytes_[block];
      sync_warp();
      copy_range(from, scratch_, 0, expected);
      sync_warp();
      const PackedBlock packed(scratch_);
      const bool is_packed = packed.has_mark();
      const std::uint32_t bytes = is_packed ? in_units(packed.bytes()) : PackedBlock::plain_bytes;
      if (bytes > expected) {
        copy_range(from, scratch_, expected, bytes);
        sync_warp();
      }
      expected = bytes;
      if (is_packed) {
        packed.unpack(tile.parts[block], rotation(block));
      } else {
        load_plain(tile.parts[block], scratch_);
      }
    }
    tile.transpose();
  }

  KINGPOST_INLINE static std::uint32_t in_units(std::uint32_t bytes) {
    return (bytes + unit_bytes - 1) / unit_bytes * unit_bytes;
  }

 private:
  static constexpr std::size_t quad_row_bytes = gpu_warp_width * sizeof(Quad);

  /// After a block that did not shrink, so many of its kind are left plain untried.
  static constexpr std::uint32_t rest_blocks = 7;

  KINGPOST_INLINE static int rotation(int block) { return block == 0 ? exponent_rotation : 8; }

  /// Leaves the block in the scratch, and returns its size.
  KINGPOST_INLINE std::uint32_t encode(const BlockWords& words, int block) {
    const PackedBlock packed(scratch_);
    std::uint32_t& rest = resting_[block];
    KINGPOST_NO_UNROLL
    for (bool must_pack = false;; must_pack = true) {
      if (must_pack || rest == 0) {
        sync_warp();
        const std::uint32_t bytes = packed.pack(words, rotation(block));
        if (must_pack || in_units(bytes) < PackedBlock::plain_bytes) return bytes;
        rest = rest_blocks + 1;
      }
      --rest;
      sync_warp();
      store_plain(words, scratch_);
      sync_warp();
      if (!packed.has_mark()) return PackedBlock::plain_bytes;
    }
  }

  KINGPOST_INLINE static void load_plain(BlockWords& words, const std::byte* from) {
    for_each_quad([&](int own, int row, std::uint32_t offset) {
      const Quad quad = load_value<Quad>(from + offset);
      KINGPOST_UNROLL
      for (int i = 0; i < 4; ++i) words.lanes[own][4 * row + i] = quad.at[i];
    });
  }

  KINGPOST_INLINE static void store_plain(const BlockWords& words, std::byte* to) {
    for_each_quad([&](int own, int row, std::uint32_t offset) {
      const std::uint32_t* const four = &words.lanes[own][4L * row];
      store_value(to + offset, Quad{{four[0], four[1], four[2], four[3]}});
    });
  }

  template <int Blocks>
  KINGPOST_INLINE static bool is_regular(const std::byte* address, std::uint32_t bytes) {
    return bytes == PackedTile<Blocks>::bytes && address_of(address) % sizeof(Quad) == 0;
  }

  template <class Visit>
  KINGPOST_INLINE static void for_each_quad(Visit visit) {
    for (int own = 0; own < lanes_of_thread; ++own) {
      KINGPOST_UNROLL
      for (int row = 0; row < 4; ++row) {
        visit(own, row,
              static_cast<std::uint32_t>(row * quad_row_bytes + (lane() + own) * sizeof(Quad)));
      }
    }
  }

  /// One part of a tile of `bytes`, between barriers of the warp.
  KINGPOST_COLD static void copy_ragged_part(const std::byte* from, std::byte* to,
                                             std::uint32_t bytes, int part) {
    bytes -= smaller(bytes, part * PackedBlock::plain_bytes);
    sync_warp();
    copy_runs(lane(), warp_width, {from}, {to}, smaller(bytes, PackedBlock::plain_bytes));
    sync_warp();
  }

  /// The units of a block that reach from `first` to `end`, with all loads in flight at once.
  KINGPOST_INLINE static void copy_range(const std::byte* from, std::byte* to, std::uint32_t first,
                                         std::uint32_t end) {
    constexpr int count = (PackedBlock::room_bytes / sizeof(Quad) + warp_width - 1) / warp_width;
    constexpr std::uint32_t step = warp_width * sizeof(Quad);
    first += lane() * sizeof(Quad);
    end = in_units(end);
    Quad quads[count] = {};
    KINGPOST_UNROLL
    for (std::uint32_t i = 0, offset = first; i < count; ++i, offset += step) {
      if (offset < end) quads[i] = load_value<Quad>(from + offset);
    }
    KINGPOST_UNROLL
    for (std::uint32_t i = 0, offset = first; i < count; ++i, offset += step) {
      if (offset < end) store_value(to + offset, quads[i]);
    }
  }

  std::byte* scratch_;
  std::uint32_t expected_bytes_[2] = {1472, PackedBlock::plain_bytes};
  std::uint32_t resting_[2] = {};
};

}  // namespace kingpost::detail
