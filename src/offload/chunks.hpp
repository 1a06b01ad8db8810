// Experts cross the link in chunks, of which a warp has one in flight.
#pragma once

#include <cstddef>
#include <cstdint>

#include "offload/lanes.hpp"

namespace kingpost::detail::offload {

inline constexpr std::uint32_t chunk_bytes = 4096;

/// For a whole warp, and at most `left` bytes. All loads come before `meanwhile` and the first
/// store, so that they cross the link together.
template <class Meanwhile>
KINGPOST_INLINE void copy_chunk(std::byte* to, const std::byte* from, std::uint32_t left,
                                Meanwhile meanwhile) {
  constexpr std::uint32_t stride = block_lanes * sizeof(Quad);
  constexpr std::uint32_t count = chunk_bytes / stride;
  each_lane([&](int lane) {
    const std::uint32_t own = lane * sizeof(Quad);
    Quad values[count] = {};
    KINGPOST_UNROLL
    for (std::uint32_t i = 0; i < count; ++i) {
      if (own + i * stride < left) values[i] = load_value<Quad>(from + (own + i * stride));
    }
    meanwhile();
    KINGPOST_UNROLL
    for (std::uint32_t i = 0; i < count; ++i) {
      if (own + i * stride < left) store_value(to + (own + i * stride), values[i]);
    }
  });
}

}  // namespace kingpost::detail::offload
