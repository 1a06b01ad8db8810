// 16-byte accesses to global memory, at any alignment.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/detail/bits.hpp"

namespace kingpost::detail {

using Vector = WordPair;
inline constexpr std::uint32_t vector_bytes = sizeof(Vector);
/// What a warp moves with one instruction.
inline constexpr std::uint32_t row_bytes = warp_width * vector_bytes;

KINGPOST_INLINE constexpr std::size_t row_offset(int row) { return std::size_t{row_bytes} * row; }

/// It is read anew each time, so that what depends on it is not kept in registers.
KINGPOST_INLINE std::uint32_t lane_index() {
  std::uint32_t lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

/// This lane's vector in the first row of a tile. The other rows are constant offsets from it.
template <class Byte>
KINGPOST_INLINE Byte* lane_vector(Byte* tile) {
  Byte* address = tile + lane_index() * vector_bytes;
  compute_now(address);
  return address;
}

/// The rows of a tile of `bytes` in which this lane has a vector.
KINGPOST_INLINE int lane_rows(std::uint32_t bytes) {
  return static_cast<int>((bytes + row_bytes - 1 - lane_index() * vector_bytes) / row_bytes);
}

KINGPOST_INLINE Vector load_vector(const std::byte* aligned) {
  Vector vector;
  asm volatile("ld.global.L1::no_allocate.v2.u64 {%0, %1}, [%2];"
               : "=l"(vector.low), "=l"(vector.high)
               : "l"(aligned));
  return vector;
}

KINGPOST_INLINE void store_vector(std::byte* aligned, Vector vector) {
  asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(aligned), "l"(vector.low), "l"(vector.high)
               : "memory");
}

/// The two aligned vectors that cover 16 bytes at any address. Loading and cutting are separate,
/// so that several loads can be in flight.
struct Straddle {
  Vector first;
  Vector second;

  /// Reads up to 15 bytes on either side of the 16.
  KINGPOST_INLINE void load(const std::byte* address) {
    const std::uint32_t shift = address_of(address) % vector_bytes;
    first = load_vector(address - shift);
    second = {};
    if (shift != 0) second = load_vector(address - shift + vector_bytes);
  }

  [[nodiscard]] KINGPOST_INLINE Vector cut(const std::byte* address) const {
    const bool upper = (address_of(address) & 8) != 0;
    const std::uint64_t a = upper ? first.high : first.low;
    const std::uint64_t b = upper ? second.low : first.high;
    const std::uint64_t c = upper ? second.high : second.low;
    const std::uint32_t bits = 8 * (address_of(address) % 8);
    return {a >> bits | b << 1 << (63 - bits), b >> bits | c << 1 << (63 - bits)};
  }
};

template <class Piece>
KINGPOST_INLINE void store_in_pieces(std::byte* address, Vector vector) {
  constexpr int pieces = 8 / sizeof(Piece);
  auto* const out = reinterpret_cast<Piece*>(address);
  KINGPOST_UNROLL
  for (int i = 0; i < pieces; ++i) {
    out[i] = static_cast<Piece>(vector.low >> (8 * sizeof(Piece) * i));
    out[pieces + i] = static_cast<Piece>(vector.high >> (8 * sizeof(Piece) * i));
  }
}

/// Stores with the widest accesses that the address allows.
KINGPOST_INLINE void store_anywhere(std::byte* address, Vector vector) {
  if (address_of(address) % vector_bytes == 0) {
    store_vector(address, vector);
  } else if (address_of(address) % 4 == 0) {
    store_in_pieces<std::uint32_t>(address, vector);
  } else if (address_of(address) % 2 == 0) {
    store_in_pieces<std::uint16_t>(address, vector);
  } else {
    store_in_pieces<std::uint8_t>(address, vector);
  }
}

}  // namespace kingpost::detail
