// 16-byte accesses to global memory.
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

/// What another lane of the whole warp offers. Lane numbers wrap round.
KINGPOST_INLINE Vector shuffle(Vector offered, std::uint32_t lane) {
  return {__shfl_sync(~0U, offered.low, static_cast<int>(lane)),
          __shfl_sync(~0U, offered.high, static_cast<int>(lane))};
}

/// The 16 bytes that start `shift` bytes into `first` and go on in `second`.
KINGPOST_INLINE Vector cut(Vector first, Vector second, std::uint32_t shift) {
  struct Quarters {
    std::uint32_t at[4];
  };
  const auto low = reinterpret<Quarters>(first);
  const auto high = reinterpret<Quarters>(second);
  std::uint32_t words[] = {low.at[0],  low.at[1],  low.at[2],  low.at[3],
                           high.at[0], high.at[1], high.at[2], high.at[3]};
  KINGPOST_UNROLL
  for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
  KINGPOST_UNROLL
  for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
  Quarters result;
  KINGPOST_UNROLL
  for (int i = 0; i < 4; ++i) result.at[i] = __funnelshift_r(words[i], words[i + 1], 8 * shift);
  return reinterpret<Vector>(result);
}

}  // namespace kingpost::detail
