// How weights are stored, and how a lane gets its share of them back. It compiles for both devices.
//
// A matrix is cut into strips of 16 rows, and a strip into blocks of 64 columns, padded with zeros.
// A strip's blocks lie one after another. Within a block each of 32 lanes has 32 weights, in the
// order in which tensor cores take them:
//
//   plain    [4 products][lane] 16 bytes
//   packed   mantissas and signs [2][lane] 16 bytes | exponent codes [3][lane] 4 bytes |
//            a base for each row | exceptions
//
// A code of 3 bits is the exponent less its row's base. Code 7 takes the next exception, a byte.
// All of a matrix's packed blocks have the same size. One with too many exceptions is spilled: its
// exponents lie whole in a table after the last block, and its codes hold their place there.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/detail/bits.hpp"

namespace kingpost::detail::offload {

inline constexpr int strip_rows = 16;
inline constexpr int block_columns = 64;
inline constexpr int block_lanes = 32;
inline constexpr int lane_weights = 32;
inline constexpr std::uint32_t plain_block_bytes = 2048;

inline constexpr std::uint32_t codes_offset = 1024;
inline constexpr std::uint32_t bases_offset = codes_offset + 384;
inline constexpr std::uint32_t exceptions_offset = bases_offset + strip_rows;
inline constexpr std::uint32_t spill_bytes = 1024;
inline constexpr std::uint32_t escape_code = 7;
/// A base and a code never carry into the next byte.
inline constexpr std::uint32_t highest_base = 255 - escape_code;
/// In the place of the first base.
inline constexpr std::uint32_t spilled_mark = 255;

struct alignas(16) Quad {
  std::uint32_t at[4];
};

/// A lane's weights, two in a word: one Quad for each product of 16 rows by 16 columns.
struct Fragments {
  Quad products[4];
};

// A product may take its rows and columns in any order. This one lets a lane read eight
// neighbouring elements of a token at once, for two products, and store two neighbouring outputs.
KINGPOST_ANYWHERE constexpr int row_of(int lane, int weight) {
  return lane / 4 * 2 + weight / 2 % 2;
}
KINGPOST_ANYWHERE constexpr int column_of(int lane, int weight) {
  return weight / 16 * 32 + lane % 4 * 8 + weight / 4 % 4 * 2 + weight % 2;
}

KINGPOST_INLINE Fragments read_plain(const std::byte* block, int lane) {
  Fragments fragments;
  KINGPOST_UNROLL
  for (int i = 0; i < 4; ++i) {
    fragments.products[i] = load_value<Quad>(block + (i * block_lanes + lane) * sizeof(Quad));
  }
  return fragments;
}

/// One lane's view of a packed block. Word q of its exponents has weights 4q to 4q + 3.
class PackedLane {
 public:
  KINGPOST_INLINE PackedLane(const std::byte* block, int lane) : block_(block), lane_(lane) {
    constexpr std::uint32_t ones = 0x01010101;
    std::uint32_t planes[3];
    KINGPOST_UNROLL
    for (int i = 0; i < 3; ++i) {
      planes[i] = load_value<std::uint32_t>(block + codes_offset + (i * block_lanes + lane) * 4L);
    }
    const std::uint32_t bases = byte_at(bases_offset + row_of(lane, 0)) * 0x0101 +
                                byte_at(bases_offset + row_of(lane, 2)) * 0x01010000;
    KINGPOST_UNROLL
    for (int q = 0; q < 8; ++q) {
      // Each byte of a plane has two codes. Its top bits make up those of the last two words.
      const std::uint32_t codes =
          q < 6 ? planes[q / 2] >> q % 2 * 3 & 7 * ones
                : (planes[q % 2] >> 6 & 3 * ones) | (planes[2] >> (q - 2) & 4 * ones);
      escapes_ |= ((codes + ones) >> 3 & ones) << q;
      exponents_[q] = codes + bases;
    }
  }

  /// The same on all lanes.
  [[nodiscard]] KINGPOST_INLINE bool is_spilled() const {
    return byte_at(bases_offset) == spilled_mark;
  }
  /// A bit for each of this lane's exceptions. Lanes take theirs in turn, from the lowest bit up.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t escapes() const { return escapes_; }

  /// An exception is what to XOR into the exponent that code 7 would give.
  KINGPOST_INLINE void take_exceptions(std::uint32_t of_earlier_lanes) {
    std::uint32_t offset = exceptions_offset + of_earlier_lanes;
    for (std::uint32_t left = escapes_; left != 0; left &= left - 1) {
      const std::uint32_t bit = lowest_bit(left);
      const std::uint32_t change = byte_at(offset++) << (bit & 24);
      KINGPOST_UNROLL
      for (std::uint32_t q = 0; q < 8; ++q) exponents_[q] ^= q == bit % 8 ? change : 0;
    }
  }

  KINGPOST_INLINE void take_spill(const std::byte* spills) {
    spills += std::size_t{load_value<std::uint32_t>(block_ + codes_offset)} * spill_bytes;
    KINGPOST_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Quad words = load_value<Quad>(spills + (half * block_lanes + lane_) * sizeof(Quad));
      KINGPOST_UNROLL
      for (int i = 0; i < 4; ++i) exponents_[4 * half + i] = words.at[i];
    }
  }

  [[nodiscard]] KINGPOST_INLINE Fragments fragments() const {
    Fragments fragments;
    KINGPOST_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Quad lows = load_value<Quad>(block_ + (half * block_lanes + lane_) * sizeof(Quad));
      KINGPOST_UNROLL
      for (int i = 0; i < 8; ++i) {
        const int word = 8 * half + i;
        // An exponent above its low byte is the weight, rotated left by one bit.
        const std::uint32_t rotated = interleave(lows.at[i / 2], exponents_[word / 2], i % 2);
        fragments.products[word / 4].at[word % 4] =
            rotated >> 1 ^ ((rotated >> 1 ^ rotated << 15) & 0x80008000);
      }
    }
    return fragments;
  }

 private:
  [[nodiscard]] KINGPOST_INLINE std::uint32_t byte_at(std::uint32_t offset) const {
    return static_cast<std::uint32_t>(block_[offset]);
  }
  /// The bytes of one half of `low`, each below its counterpart of `high`.
  KINGPOST_INLINE static std::uint32_t interleave(std::uint32_t low, std::uint32_t high, int half) {
#ifdef __CUDACC__
    return __byte_perm(low, high, half == 0 ? 0x5140 : 0x7362);
#else
    const auto spread = [&](std::uint32_t word) {
      return (word >> 16 * half & 0xff) | (word >> 16 * half & 0xff00) << 8;
    };
    return spread(low) | spread(high) << 8;
#endif
  }

  const std::byte* block_;
  int lane_;
  std::uint32_t exponents_[8] = {};
  std::uint32_t escapes_ = 0;
};

/// Consecutive strips of a matrix in one memory.
struct Strips {
  const std::byte* blocks = nullptr;
  const std::byte* spills = nullptr;
  std::uint32_t block_bytes = plain_block_bytes;
  int first = 0;
  int count = 0;

  /// `steps` is the number of blocks in a strip.
  [[nodiscard]] KINGPOST_ANYWHERE const std::byte* at(int strip, int step, int steps) const {
    return blocks + (static_cast<std::size_t>(strip - first) * steps + step) * block_bytes;
  }
};

}  // namespace kingpost::detail::offload
