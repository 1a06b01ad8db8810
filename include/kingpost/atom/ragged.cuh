// A warp's copy and reduce for tiles whose addresses or length are no multiple of 16 bytes.
#pragma once

#include <type_traits>

#include "kingpost/atom/reducer.hpp"
#include "kingpost/atom/vector.cuh"
#include "kingpost/atom/work_list.hpp"

namespace kingpost::detail {

/// Cuts a tile into a body of vectors that are aligned in the destination, and two edges that go
/// element by element. The tail is long enough that no Straddle reads past the tile's end.
struct RaggedTile {
  std::uint32_t head_bytes;
  std::uint32_t body_bytes;
  std::uint32_t edge_bytes;

  KINGPOST_INLINE RaggedTile(const std::byte* destination, std::uint32_t bytes)
      : head_bytes(smaller<std::uint32_t>(-address_of(destination) % vector_bytes, bytes)),
        body_bytes(larger((bytes - head_bytes) / vector_bytes, 1U) * vector_bytes - vector_bytes),
        edge_bytes(bytes - body_bytes) {}

  /// The offset in the tile of the edges' byte `index`.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t edge_offset(std::uint32_t index) const {
    return index < head_bytes ? index : index + body_bytes;
  }
};

KINGPOST_COLD void copy_ragged(const std::byte* source, std::byte* destination,
                               std::uint32_t bytes) {
  constexpr int rows = 4;
  const RaggedTile tile(destination, bytes);

  // The edges hold at most 46 bytes. Their loads stay in flight while the body is copied.
  std::byte edges[2] = {};
  KINGPOST_UNROLL
  for (std::uint32_t i = 0; i < 2; ++i) {
    const std::uint32_t index = lane_index() + i * warp_width;
    if (index < tile.edge_bytes) edges[i] = source[tile.edge_offset(index)];
  }

  const std::uint32_t end = tile.head_bytes + tile.body_bytes;
  KINGPOST_NO_UNROLL
  for (std::uint32_t at = tile.head_bytes + lane_index() * vector_bytes; at < end;
       at += rows * row_bytes) {
    Straddle loaded[rows];
    KINGPOST_UNROLL
    for (int row = 0; row < rows; ++row) {
      if (at + row * row_bytes < end) loaded[row].load(source + at + row_offset(row));
    }
    KINGPOST_UNROLL
    for (int row = 0; row < rows; ++row) {
      if (at + row * row_bytes < end) {
        store_vector(destination + at + row_offset(row), loaded[row].cut(source + at));
      }
    }
  }

  KINGPOST_UNROLL
  for (std::uint32_t i = 0; i < 2; ++i) {
    const std::uint32_t index = lane_index() + i * warp_width;
    if (index < tile.edge_bytes) destination[tile.edge_offset(index)] = edges[i];
  }
}

/// A Folding goes by value, or its callers would all keep it on the stack.
template <class List>
using Passed = std::conditional_t<std::is_same_v<List, Folding>, Folding, const List&>;

/// Reduces bytes [offset, offset + bytes) of every source into every destination.
template <class Reducer, class PassedList>
KINGPOST_COLD void reduce_ragged(Reducer reducer, PassedList list, std::size_t offset,
                                 std::uint32_t bytes) {
  const int sources = list.source_count;
  const int destinations = list.destination_count;
  constexpr int group = Reducer::reduces && Reducer::is_common ? 4 : 1;
  constexpr std::uint32_t element_bytes = Reducer::element_bytes;
  const RaggedTile tile(list.destinations[0] + offset, bytes);

  KINGPOST_NO_UNROLL
  for (std::uint32_t at = lane_index() * vector_bytes; at < tile.body_bytes; at += row_bytes) {
    const std::size_t position = offset + tile.head_bytes + at;
    typename Reducer::Total low{};
    typename Reducer::Total high{};
    KINGPOST_NO_UNROLL
    for (int first = 0; first < sources; first += group) {
      Straddle loaded[group];
      KINGPOST_UNROLL
      for (int i = 0; i < group; ++i) {
        if (first + i < sources) loaded[i].load(list.sources[first + i] + position);
      }
      KINGPOST_UNROLL
      for (int i = 0; i < group; ++i) {
        if (first + i >= sources) break;
        const Vector next = loaded[i].cut(list.sources[first + i] + position);
        fold(reducer, first + i == 0, low, next.low);
        fold(reducer, first + i == 0, high, next.high);
      }
    }
    const Vector result = {reducer.finish(low), reducer.finish(high)};
    KINGPOST_NO_UNROLL
    for (int i = 0; i < destinations; ++i) store_anywhere(list.destinations[i] + position, result);
  }

  KINGPOST_NO_UNROLL
  for (std::uint32_t index = lane_index() * element_bytes; index < tile.edge_bytes;
       index += warp_width * element_bytes) {
    const std::size_t position = offset + tile.edge_offset(index);
    typename Reducer::Total total{};
    KINGPOST_NO_UNROLL
    for (int i = 0; i < sources; ++i) {
      fold(reducer, i == 0, total, load_bytes(list.sources[i] + position, element_bytes));
    }
    const std::uint64_t result = reducer.finish(total);
    KINGPOST_NO_UNROLL
    for (int i = 0; i < destinations; ++i) {
      store_bytes(list.destinations[i] + position, element_bytes, result);
    }
  }
}

}  // namespace kingpost::detail
