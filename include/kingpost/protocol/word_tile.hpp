// How the packet mode reads and writes the user's buffers: in words of 8 bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/protocol/flow.hpp"

namespace kingpost::detail {

/// How a thread walks a buffer: it holds `Rows` words at a time, one from each row of a warp's
/// tile.
template <int Rows, bool Aligned>
struct WordTile {
  static constexpr int rows = Rows;
  static constexpr std::uint32_t row_bytes = 8 * warp_width;
  static constexpr std::uint32_t bytes = Rows * row_bytes;

  /// The offset of this thread's word in the first row, and the buffer's length.
  std::uint32_t first;
  std::uint32_t end;

  [[nodiscard]] KINGPOST_INLINE bool has(int row) const { return first + row * row_bytes < end; }

  /// Rows past the end repeat the first, so that loads need no condition.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t offset(int row) const {
    return row > 0 && has(row) ? first + row * row_bytes : first;
  }

  [[nodiscard]] KINGPOST_INLINE std::uint64_t load(const std::byte* buffer, int row) const {
    const std::byte* const address = buffer + offset(row);
    return Aligned || ((warp_width == 1 || address_of(address) % 8 == 0) && end - offset(row) >= 8)
               ? load_word(address)
               : load_bytes(address, end - offset(row));
  }

  KINGPOST_INLINE void store(std::byte* buffer, int row, std::uint64_t word) const {
    std::byte* const address = buffer + offset(row);
    if constexpr (Aligned) {
      store_word(address, word);
    } else if (end - offset(row) >= 8) {
      store_word_anywhere(address, word);
    } else {
      store_bytes(address, end - offset(row), word);
    }
  }

  /// All rows, with their loads in flight together.
  KINGPOST_INLINE void load_all(const std::byte* buffer, std::uint64_t* words) const {
    if constexpr (Aligned || warp_width == 1) {
      KINGPOST_UNROLL
      for (int row = 0; row < Rows; ++row) words[row] = load(buffer, row);
    } else {
      load_shifted(buffer, words);
    }
  }

  /// These two are the same for the whole warp.
  [[nodiscard]] KINGPOST_INLINE bool is_empty() const { return first - 8 * lane() >= end; }
  [[nodiscard]] KINGPOST_INLINE bool is_full() const { return first - 8 * lane() + bytes <= end; }

  /// For a whole warp, a full tile and a buffer that is not aligned: lanes pass bytes on, and store
  /// aligned words. A store that fills a sector in part costs as much as a whole one.
  KINGPOST_INLINE void store_shifted(std::byte* buffer, const std::uint64_t* words) const {
    const std::uint32_t shift = address_of(buffer) % 8;
    const bool is_last = lane() == warp_width - 1;
    KINGPOST_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const std::uint64_t previous =
          from_previous_lane(is_last ? words[(row + Rows - 1) % Rows] : words[row], lane());
      if (row > 0 || lane() > 0) {
        store_word(buffer - shift + (first + row * row_bytes),
                   join(previous, words[row], 8 - shift));
      }
    }
    if (lane() == 0 || is_last) {
      store_word_anywhere(buffer + first + (is_last ? bytes - row_bytes : 0),
                          is_last ? words[Rows - 1] : words[0]);
    }
  }

 private:
  [[nodiscard]] KINGPOST_INLINE std::uint32_t lane() const { return first / 8 % warp_width; }

  /// Cuts each word out of the two aligned ones that hold it. The buffer's last aligned word is
  /// read only as far as the buffer goes. There is no branch, which would put loads in series.
  KINGPOST_INLINE void load_shifted(const std::byte* buffer, std::uint64_t* words) const {
    const std::uint32_t shift = address_of(buffer) % 8;
    const std::byte* const aligned = buffer - shift;
    const std::uint32_t whole_end = (end + shift) / 8 * 8;
    const std::uint32_t rest = first + bytes >= whole_end ? (end + shift) % 8 : 0;
    const std::byte* const tail = aligned + whole_end;
    const std::uint64_t four = load_if<std::uint32_t>((rest & 4) != 0, tail);
    const std::uint64_t two = load_if<std::uint16_t>((rest & 2) != 0, tail + (rest & 4));
    const std::uint64_t one = load_if<std::uint8_t>((rest & 1) != 0, tail + (rest & 6));
    std::uint64_t halves[Rows][2];
    KINGPOST_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) {
      const std::uint32_t at = first + i / 2 * row_bytes + i % 2 * 8;
      halves[i / 2][i % 2] = load_if<std::uint64_t>(at < whole_end, aligned + at);
    }
    const std::uint64_t last = four | two << 8 * (rest & 4) | one << 8 * (rest & 6);
    KINGPOST_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const std::uint32_t at = first + row * row_bytes;
      words[row] = join(at < whole_end ? halves[row][0] : last,
                        at + 8 < whole_end ? halves[row][1] : last, shift);
    }
  }

  template <class Piece>
  KINGPOST_INLINE static std::uint64_t load_if(bool wanted, const std::byte* address) {
    return wanted ? load_value<Piece>(address) : 0;
  }

  /// The word that starts `shift` bytes into `low`, for a shift below 8.
  KINGPOST_INLINE static std::uint64_t join(std::uint64_t low, std::uint64_t high,
                                            std::uint32_t shift) {
    return low >> 8 * shift | high << 1 << (63 - 8 * shift);
  }
};

/// The call's input and output as they are. A fused operation has buffers of its own, which offer
/// `load(call, extent, tile, row)` and `store(call, extent, tile, row, word)`.
struct PlainBuffers {};

}  // namespace kingpost::detail
