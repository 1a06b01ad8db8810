// How a team packs one piece of a message for the network, and gets it back.
//
//   each block's offset | the bytes after the last whole tile | blocks, in the order that they
//   ended
//
// All three begin at whole units. A piece that would hardly shrink travels plain, which its size
// tells.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/packed_tile.hpp"
#include "net/envelope.hpp"

namespace kingpost::detail::multihost {

/// What a buffer needs beyond its piece, since a block is read before its size is known.
inline constexpr std::size_t overread_bytes = 4096;

/// In a GPU's shared memory.
struct PieceIndex {
  /// In units.
  alignas(16) std::uint16_t offsets[net::payload_limit / PackedBlock::plain_bytes];
  std::uint32_t end_bytes;
};

template <int Blocks, class Team>
class PackedPiece {
 public:
  /// `bytes` is the plain size, at most a payload's.
  KINGPOST_INLINE PackedPiece(const Team& team, std::uint32_t bytes, PieceIndex& index,
                              std::byte* warp_scratch)
      : team_(team), bytes_(bytes), index_(index), mover_(warp_scratch) {}

  /// Returns the size of what it wrote.
  KINGPOST_INLINE std::uint32_t pack(const std::byte* from, std::byte* to) {
    const std::uint32_t head_bytes = index_bytes() + TileMover::in_units(tail_bytes());
    if (team_.thread() == 0) index_.end_bytes = head_bytes;
    on_threads(team_, index_bytes() / 2, [&](int block) { index_.offsets[block] = 0; });
    team_.sync();
    // A sample from all over the piece goes first, so that little time is spent on noise.
    const int stride = larger(tiles() / sample_tiles, 1);
    const int sampled = (tiles() + stride - 1) / stride;
    bool shrinks = true;
    KINGPOST_NO_UNROLL
    for (int pass = 0; pass < 2 && shrinks; ++pass) {
      const int count = pass == 0 ? sampled : tiles() - sampled;
      on_warps(team_, count, [&](int i) {
        pack_tile(from, to, pass == 0 ? i * stride : i + i / (stride - 1) + 1);
      });
      team_.sync();
      const std::uint32_t plain_bytes = pass == 0 ? head_bytes + sampled * Tile::bytes : bytes_;
      shrinks = team_.all(index_.end_bytes < plain_bytes - plain_bytes / 32);
    }
    if (!shrinks) {
      copy(from, to, bytes_);
      return bytes_;
    }
    copy(reinterpret_cast<const std::byte*>(index_.offsets), to, index_bytes());
    copy(from + bytes_ - tail_bytes(), to + index_bytes(), tail_bytes());
    return index_.end_bytes;
  }

  /// Whatever `from` holds, it reads only within a payload and `overread_bytes`.
  KINGPOST_INLINE void unpack(const std::byte* from, std::byte* to) {
    copy(from, reinterpret_cast<std::byte*>(index_.offsets), index_bytes());
    copy(from + index_bytes(), to + bytes_ - tail_bytes(), tail_bytes());
    team_.sync();
    on_warps(team_, tiles(), [&](int number) {
      Tile tile;
      mover_.unpack(tile, [&](int block) {
        const std::size_t units = index_.offsets[number * Blocks + block];
        return from + smaller(units * TileMover::unit_bytes, net::payload_limit);
      });
      mover_.store(tile, to + std::size_t{Tile::bytes} * number, Tile::bytes);
    });
  }

 private:
  using Tile = PackedTile<Blocks>;
  static constexpr int sample_tiles = 16;

  KINGPOST_INLINE void pack_tile(const std::byte* from, std::byte* to, int number) {
    Tile tile;
    mover_.load(tile, from + std::size_t{Tile::bytes} * number, Tile::bytes);
    mover_.pack(tile, [&](int block, std::uint32_t bytes) {
      const std::uint32_t room = TileMover::in_units(bytes);
      const std::uint32_t offset = from_lane(lane() == 0 ? add(&index_.end_bytes, room) : 0, 0);
      if (lane() == 0) index_.offsets[number * Blocks + block] = offset / TileMover::unit_bytes;
      return offset + room < bytes_ ? to + offset : nullptr;
    });
  }

  [[nodiscard]] KINGPOST_INLINE int tiles() const { return static_cast<int>(bytes_ / Tile::bytes); }
  [[nodiscard]] KINGPOST_INLINE std::uint32_t tail_bytes() const { return bytes_ % Tile::bytes; }
  [[nodiscard]] KINGPOST_INLINE std::uint32_t index_bytes() const {
    return TileMover::in_units(2 * Blocks * tiles());
  }

  KINGPOST_INLINE void copy(const std::byte* from, std::byte* to, std::uint32_t bytes) const {
    copy_runs(team_.thread(), team_.threads(), {from}, {to}, bytes);
  }

  const Team& team_;
  std::uint32_t bytes_;
  PieceIndex& index_;
  TileMover mover_;
};

}  // namespace kingpost::detail::multihost
