// The code with which floats are packed without loss, in offloaded weights and on slow links.
//
// A lane has 32 numbers of 16 bits. Each is rotated so that its high byte is the one that varies
// least, which for bfloat16 is the exponent. The low bytes stay as they are. A high byte becomes a
// code of 3 bits, its distance from a base. Code 7 takes the next exception, a byte.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/detail/bits.hpp"

namespace kingpost::detail {

inline constexpr std::uint32_t escape_code = 7;
/// A base and a code never carry into the next byte.
inline constexpr std::uint32_t highest_base = 255 - escape_code;
inline constexpr std::uint32_t each_byte = 0x01010101;
/// Brings a bfloat16's exponent into its high byte.
inline constexpr int exponent_rotation = 1;

struct alignas(16) Quad {
  std::uint32_t at[4];
};

/// Word q has the bytes of numbers 4q to 4q + 3.
struct LaneBytes {
  std::uint32_t words[8];
};

/// Each byte of a plane has two codes. Its top bits make up those of the last two words.
struct CodePlanes {
  std::uint32_t words[3];
};

/// Rotates both numbers in a word to the left, by 1 to 15 bits.
KINGPOST_INLINE std::uint32_t rotate_pair(std::uint32_t pair, int bits) {
  const std::uint32_t wrapped = ((1U << bits) - 1) * 0x00010001;
  return (pair << bits & ~wrapped) | (pair >> (16 - bits) & wrapped);
}

/// The low or the high bytes of four numbers.
KINGPOST_INLINE std::uint32_t bytes_of_pairs(std::uint32_t first, std::uint32_t second, int high) {
  return pick_bytes(first, second, high == 0 ? 0x6420 : 0x7531);
}

/// The inverse, for the first or the second pair.
KINGPOST_INLINE std::uint32_t pair_of_bytes(std::uint32_t lows, std::uint32_t highs, int second) {
  return pick_bytes(lows, highs, second == 0 ? 0x5140 : 0x7362);
}

/// A lane's exceptions are in the order of its bits of `escapes`: bit 8b + q is byte b of word q.
class ByteEncoder {
 public:
  /// `bases` has one for each byte of a word.
  KINGPOST_INLINE ByteEncoder(const LaneBytes& bytes, std::uint32_t bases) {
    constexpr std::uint32_t tops = 0x80 * each_byte;
    KINGPOST_UNROLL
    for (int q = 0; q < 8; ++q) {
      // Four subtractions, none of which borrows from the next.
      const std::uint32_t word = bytes.words[q];
      const std::uint32_t distances = ((word | tops) - (bases & ~tops)) ^ ((word ^ ~bases) & tops);
      const std::uint32_t too_far =
          (((distances & ~tops) + (0x80 - escape_code) * each_byte) | distances) >> 7 & each_byte;
      escapes_ |= too_far << q;
      codes_[q] = (distances | too_far * escape_code) & escape_code * each_byte;
      changes_[q] = word ^ (bases + escape_code * each_byte);
    }
  }

  [[nodiscard]] KINGPOST_INLINE std::uint32_t escapes() const { return escapes_; }

  [[nodiscard]] KINGPOST_INLINE CodePlanes planes() const {
    const std::uint32_t tops[] = {codes_[6] & 3 * each_byte, codes_[7] & 3 * each_byte,
                                  (codes_[6] >> 2 & each_byte) | (codes_[7] >> 1 & 2 * each_byte)};
    CodePlanes planes = {};
    KINGPOST_UNROLL
    for (std::size_t i = 0; i < 3; ++i) {
      planes.words[i] = codes_[2 * i] | codes_[2 * i + 1] << 3 | tops[i] << 6;
    }
    return planes;
  }

  /// An exception is what to XOR into the byte that code 7 would give.
  KINGPOST_INLINE void write_exceptions(std::byte* next) const {
    KINGPOST_UNROLL
    for (int bit = 0; bit < 32; ++bit) {
      if ((escapes_ >> bit & 1) != 0)
        *next++ = static_cast<std::byte>(changes_[bit % 8] >> (bit & 24));
    }
  }

 private:
  std::uint32_t codes_[8] = {};
  std::uint32_t changes_[8] = {};
  std::uint32_t escapes_ = 0;
};

struct ByteDecoder {
  KINGPOST_INLINE ByteDecoder(const CodePlanes& planes, std::uint32_t bases) {
    KINGPOST_UNROLL
    for (int q = 0; q < 8; ++q) {
      const std::uint32_t codes = q < 6 ? planes.words[q / 2] >> q % 2 * 3 & 7 * each_byte
                                        : (planes.words[q % 2] >> 6 & 3 * each_byte) |
                                              (planes.words[2] >> (q - 2) & 4 * each_byte);
      escapes |= ((codes + each_byte) >> 3 & each_byte) << q;
      bytes.words[q] = codes + bases;
    }
  }

  KINGPOST_INLINE void take_exceptions(const std::byte* next) {
    for (std::uint32_t left = escapes; left != 0; left &= left - 1) {
      const std::uint32_t bit = lowest_bit(left);
      const std::uint32_t change = static_cast<std::uint32_t>(*next++) << (bit & 24);
      KINGPOST_UNROLL
      for (std::uint32_t q = 0; q < 8; ++q) bytes.words[q] ^= q == bit % 8 ? change : 0;
    }
  }

  /// They are right once the exceptions have been taken.
  LaneBytes bytes = {};
  std::uint32_t escapes = 0;
};

}  // namespace kingpost::detail
