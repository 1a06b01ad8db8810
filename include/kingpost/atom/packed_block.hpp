// How a warp packs 1,024 numbers of 16 bits for a link, and gets them back. Any bits survive.
//
//   low bytes [2][lane] 16 bytes | codes [3][lane] 4 bytes | a base for each lane | mark | extras
//
// The lanes' extras follow each other, and are their exceptions. A lane that would have more than
// 20 is plain: 12 of its high bytes take the place of its codes, and the others are its extras.
//
// A block that would not shrink stays as it is, unless it has the mark in that place.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/byte_codes.hpp"
#include "kingpost/detail/warp.hpp"

namespace kingpost::detail {

/// A CPU's thread plays all lanes in turn.
inline constexpr int lanes_of_thread = gpu_warp_width / warp_width;

/// A thread's share of a block.
struct BlockWords {
  std::uint32_t lanes[lanes_of_thread][16];
};

/// It lies in a warp's scratch. Every lane calls each function.
class PackedBlock {
 public:
  static constexpr std::uint32_t plain_bytes = 2048;
  static constexpr std::uint32_t codes_offset = 1024;
  static constexpr std::uint32_t bases_offset = codes_offset + 384;
  static constexpr std::uint32_t mark_offset = bases_offset + gpu_warp_width;
  static constexpr std::uint32_t least_bytes = mark_offset + 1;
  static constexpr std::uint32_t most_extras = 20;
  static constexpr std::uint32_t most_bytes = least_bytes + gpu_warp_width * most_extras;
  /// Whole lines that hold any block: 17/16 of a plain one.
  static constexpr std::uint32_t room_bytes = 2176;

  KINGPOST_INLINE explicit PackedBlock(std::byte* scratch) : block_(scratch) {}

  /// For one that has been written plain or packed, and of which `least_bytes` are here.
  [[nodiscard]] KINGPOST_INLINE bool has_mark() const { return block_[mark_offset] == mark; }

  /// Returns its size.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t pack(const BlockWords& words, int rotation) const {
    std::uint32_t bytes = least_bytes;
    if (lane() == 0) block_[mark_offset] = mark;
    for (int i = 0; i < lanes_of_thread; ++i)
      pack_lane(lane() + i, words.lanes[i], rotation, bytes);
    return bytes;
  }

  /// Its first `least_bytes` tell its size.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t bytes() const {
    std::uint32_t extras = 0;
    for (int i = 0; i < lanes_of_thread; ++i) extras += extras_of(lane() + i, decoder(lane() + i));
    return least_bytes + warp_sum(extras);
  }

  KINGPOST_INLINE void unpack(BlockWords& words, int rotation) const {
    std::uint32_t bytes = least_bytes;
    for (int i = 0; i < lanes_of_thread; ++i) {
      unpack_lane(lane() + i, words.lanes[i], rotation, bytes);
    }
  }

 private:
  static constexpr std::byte mark{0xd5};
  /// In the place of a base.
  static constexpr std::uint32_t plain_mark = 255;

  /// The window of codes reaches down from the largest byte, or from below outliers, or up from 0.
  KINGPOST_INLINE static std::uint32_t choose_base(const LaneBytes& highs) {
    std::uint32_t top = escape_code - 1;
    KINGPOST_UNROLL
    for (int i = 0; i < 32; ++i) top = larger(top, highs.words[i / 4] >> i % 4 * 8 & 0xff);
    top = smaller(top + 1 - escape_code, highest_base);
    std::uint32_t best = ~0U;
    KINGPOST_NO_UNROLL
    for (const std::uint32_t drop : {0U, 1U, 2U, 4U, 255U}) {
      const std::uint32_t base = top - smaller(drop, top);
      best = smaller(best, count_bits(ByteEncoder(highs, base * each_byte).escapes()) << 8 | base);
    }
    return best >> 8 > most_extras ? plain_mark : best & 0xff;
  }

  /// Gives this lane `count` bytes after the lanes before it, and adds all lanes' to `end`.
  [[nodiscard]] KINGPOST_INLINE std::byte* extras(std::uint32_t count, std::uint32_t& end) const {
    const std::uint32_t first = end + sum_before(count);
    end = from_lane(first + count, warp_width - 1);
    return block_ + first;
  }

  [[nodiscard]] KINGPOST_INLINE std::byte* lows_of(int own, int half) const {
    return block_ + (half * gpu_warp_width + own) * sizeof(Quad);
  }
  [[nodiscard]] KINGPOST_INLINE std::byte* plane_of(int own, int plane) const {
    return block_ + codes_offset + (plane * gpu_warp_width + own) * sizeof(std::uint32_t);
  }
  [[nodiscard]] KINGPOST_INLINE std::uint32_t base_of(int own) const {
    return static_cast<std::uint32_t>(block_[bases_offset + own]);
  }

  KINGPOST_INLINE void pack_lane(int own, const std::uint32_t (&words)[16], int rotation,
                                 std::uint32_t& end) const {
    Quad lows[2] = {};
    LaneBytes highs = {};
    KINGPOST_UNROLL
    for (std::size_t q = 0; q < 8; ++q) {
      const std::uint32_t first = rotate_pair(words[2 * q], rotation);
      const std::uint32_t second = rotate_pair(words[2 * q + 1], rotation);
      lows[q / 4].at[q % 4] = bytes_of_pairs(first, second, 0);
      highs.words[q] = bytes_of_pairs(first, second, 1);
    }
    store_value(lows_of(own, 0), lows[0]);
    store_value(lows_of(own, 1), lows[1]);
    const std::uint32_t base = choose_base(highs);
    const bool is_plain = base == plain_mark;
    block_[bases_offset + own] = static_cast<std::byte>(base);
    const ByteEncoder encoder(highs, base * each_byte);
    const CodePlanes planes = encoder.planes();
    KINGPOST_UNROLL
    for (int i = 0; i < 3; ++i)
      store_value(plane_of(own, i), is_plain ? highs.words[i] : planes.words[i]);
    std::byte* const next = extras(is_plain ? most_extras : count_bits(encoder.escapes()), end);
    if (!is_plain) {
      encoder.write_exceptions(next);
      return;
    }
    KINGPOST_UNROLL
    for (std::uint32_t i = 0; i < most_extras; ++i) {
      next[i] = static_cast<std::byte>(highs.words[3 + i / 4] >> i % 4 * 8);
    }
  }

  [[nodiscard]] KINGPOST_INLINE ByteDecoder decoder(int own) const {
    CodePlanes planes = {};
    KINGPOST_UNROLL
    for (int i = 0; i < 3; ++i) planes.words[i] = load_value<std::uint32_t>(plane_of(own, i));
    return {planes, base_of(own) * each_byte};
  }

  /// Whatever the block holds, the extras lie within `most_bytes`.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t extras_of(int own, const ByteDecoder& highs) const {
    return base_of(own) == plain_mark ? most_extras
                                      : smaller(count_bits(highs.escapes), most_extras);
  }

  KINGPOST_INLINE void unpack_lane(int own, std::uint32_t (&words)[16], int rotation,
                                   std::uint32_t& end) const {
    ByteDecoder highs = decoder(own);
    const std::byte* const next = extras(extras_of(own, highs), end);
    if (base_of(own) == plain_mark) {
      KINGPOST_UNROLL
      for (int q = 0; q < 8; ++q) {
        highs.bytes.words[q] = q < 3
                                   ? load_value<std::uint32_t>(plane_of(own, q))
                                   : static_cast<std::uint32_t>(load_bytes(next + (q - 3) * 4L, 4));
      }
    } else {
      highs.take_exceptions(next);
    }
    const Quad lows[] = {load_value<Quad>(lows_of(own, 0)), load_value<Quad>(lows_of(own, 1))};
    KINGPOST_UNROLL
    for (int i = 0; i < 16; ++i) {
      words[i] = rotate_pair(
          pair_of_bytes(lows[i / 8].at[i / 2 % 4], highs.bytes.words[i / 2], i % 2), 16 - rotation);
    }
  }

  std::byte* block_;
};

}  // namespace kingpost::detail
