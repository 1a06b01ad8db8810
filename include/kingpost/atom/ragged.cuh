// A warp's copy and reduce for addresses or lengths that are no multiple of 16 bytes.
//
// Memory is still touched in aligned vectors. A lane gets the bytes that it lacks from its
// neighbour, after a load or before a store. A tile's two edges go element by element, and are
// loaded together with its body, so a tile takes one round trip.
#pragma once

#include <type_traits>

#include "kingpost/atom/reducer.hpp"
#include "kingpost/atom/vector.cuh"
#include "kingpost/atom/work_list.hpp"

namespace kingpost::detail {

template <int Bytes>
using Unsigned =
    std::conditional_t<Bytes <= 2, std::conditional_t<Bytes == 1, std::uint8_t, std::uint16_t>,
                       std::conditional_t<Bytes == 4, std::uint32_t, std::uint64_t>>;

/// `Rows` rows of vectors, whose first starts `lead` bytes before the tile. If `lead` is not 0, the
/// destinations must be aligned with those vectors. Nothing is read past the tile's end.
template <int Rows, int ElementBytes>
class RaggedTile {
 public:
  using Element = Unsigned<ElementBytes>;
  static constexpr int rows = Rows;
  static constexpr int edge_rows = ElementBytes == 1 ? 2 : 1;

  /// A lane's part of a tile.
  struct Share {
    Vector body[Rows];
    Element edges[edge_rows];
  };

  KINGPOST_INLINE RaggedTile(std::uint32_t bytes, std::uint32_t lead)
      : lane_(lane_index()),
        bytes_(bytes),
        lead_(lead),
        vectors_(smaller<std::uint32_t>((bytes + lead) / vector_bytes, Rows * warp_width)) {}

  /// It is apart from `align`, so that several sources' loads can be in flight.
  KINGPOST_INLINE void load(const std::byte* source, Share& share) const {
    const std::byte* const first = source - lead_ - shift(source) + lane_offset();
    KINGPOST_UNROLL
    for (int row = 0; row < Rows; ++row) {
      if (is_within(row, lead_ != 0, 0)) share.body[row] = load_vector(first + row_offset(row));
    }
    KINGPOST_UNROLL
    for (int row = 0; row < edge_rows; ++row) {
      if (has_edge(row)) share.edges[row] = load_value<Element>(source + edge_offset(row));
    }
  }

  /// Afterwards the body's last vector may be incomplete. The edges cover it.
  KINGPOST_INLINE void align(const std::byte* source, Share& share) const {
    if (shift(source) == 0) return;
    KINGPOST_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vector offered = share.body[row];
      const Vector next =
          shuffle(row + 1 < Rows && lane_ == 0 ? share.body[(row + 1) % Rows] : offered, lane_ + 1);
      share.body[row] = cut(offered, next, shift(source));
    }
  }

  KINGPOST_INLINE void store(std::byte* destination, const Share& share) const {
    const std::uint32_t behind = shift(destination);
    std::byte* const first = destination - lead_ - behind + lane_offset();
    KINGPOST_UNROLL
    for (int row = 0; row < Rows; ++row) {
      Vector vector = share.body[row];
      if (behind != 0) {
        const Vector previous = shuffle(
            row > 0 && lane_ == warp_width - 1 ? share.body[(row + Rows - 1) % Rows] : vector,
            lane_ - 1);
        vector = cut(previous, vector, vector_bytes - behind);
      }
      if (is_within(row, (lead_ | behind) != 0, 1)) store_vector(first + row_offset(row), vector);
    }
    KINGPOST_UNROLL
    for (int row = 0; row < edge_rows; ++row) {
      if (has_edge(row)) store_value(destination + edge_offset(row), share.edges[row]);
    }
  }

 private:
  /// The body can leave out 15 bytes at the start and 46 at the end. The edges may overlap it.
  static constexpr std::uint32_t head_bytes = 16;
  static constexpr std::uint32_t edge_bytes = 64;

  [[nodiscard]] KINGPOST_INLINE std::uint32_t lane_offset() const { return lane_ * vector_bytes; }

  [[nodiscard]] KINGPOST_INLINE std::uint32_t shift(const std::byte* address) const {
    return (address_of(address) - lead_) % vector_bytes;
  }

  [[nodiscard]] KINGPOST_INLINE bool is_within(int row, bool skips_first,
                                               std::uint32_t skipped_last) const {
    return row * warp_width + lane_ + skipped_last < vectors_ &&
           !(row == 0 && skips_first && lane_ == 0);
  }

  [[nodiscard]] KINGPOST_INLINE std::uint32_t edge_index(int row) const {
    return (row * warp_width + lane_) * ElementBytes;
  }
  [[nodiscard]] KINGPOST_INLINE bool has_edge(int row) const {
    return edge_index(row) < (bytes_ < edge_bytes ? bytes_ : edge_bytes);
  }
  [[nodiscard]] KINGPOST_INLINE std::uint32_t edge_offset(int row) const {
    const std::uint32_t index = edge_index(row);
    return index < head_bytes || bytes_ < edge_bytes ? index : bytes_ - edge_bytes + index;
  }

  std::uint32_t lane_;
  std::uint32_t bytes_;
  std::uint32_t lead_;
  std::uint32_t vectors_;
};

/// Takes the sources `Slots` at a time.
template <int Slots, class Reducer, class Tile, class List>
KINGPOST_INLINE auto fold_ragged(const Reducer& reducer, const Tile& tile, const List& list,
                                 std::size_t offset) {
  const int sources = Reducer::reduces ? list.source_count : 1;
  typename Reducer::Total body[Tile::rows][2] = {};
  typename Reducer::Total edges[Tile::edge_rows] = {};
  KINGPOST_NO_UNROLL
  for (int first = 0; first < sources; first += Slots) {
    typename Tile::Share shares[Slots] = {};
    KINGPOST_UNROLL
    for (int slot = 0; slot < Slots; ++slot) {
      if (slot == 0 || first + slot < sources) {
        tile.load(list.sources[first + slot] + offset, shares[slot]);
      }
    }
    KINGPOST_UNROLL
    for (int slot = 0; slot < Slots; ++slot) {
      if (slot > 0 && first + slot >= sources) break;
      const bool is_first = slot == 0 && first == 0;
      tile.align(list.sources[first + slot] + offset, shares[slot]);
      KINGPOST_UNROLL
      for (int row = 0; row < Tile::rows; ++row) {
        fold(reducer, is_first, body[row][0], shares[slot].body[row].low);
        fold(reducer, is_first, body[row][1], shares[slot].body[row].high);
      }
      KINGPOST_UNROLL
      for (int row = 0; row < Tile::edge_rows; ++row) {
        fold(reducer, is_first, edges[row], shares[slot].edges[row]);
      }
    }
  }

  typename Tile::Share result;
  KINGPOST_UNROLL
  for (int row = 0; row < Tile::rows; ++row) {
    result.body[row] = {reducer.finish(body[row][0]), reducer.finish(body[row][1])};
  }
  KINGPOST_UNROLL
  for (int row = 0; row < Tile::edge_rows; ++row) {
    result.edges[row] = static_cast<typename Tile::Element>(reducer.finish(edges[row]));
  }
  return result;
}

template <class Reducer, class Tile>
KINGPOST_INLINE auto add_two_ragged(const Reducer& reducer, const Tile& tile,
                                    const std::byte* first, const std::byte* second) {
  typename Tile::Share sum = {};
  typename Tile::Share next = {};
  tile.load(first, sum);
  tile.load(second, next);
  tile.align(first, sum);
  tile.align(second, next);
  KINGPOST_UNROLL
  for (int row = 0; row < Tile::rows; ++row) {
    sum.body[row] = {reducer.add_two(sum.body[row].low, next.body[row].low),
                     reducer.add_two(sum.body[row].high, next.body[row].high)};
  }
  KINGPOST_UNROLL
  for (int row = 0; row < Tile::edge_rows; ++row) {
    sum.edges[row] =
        static_cast<typename Tile::Element>(reducer.add_two(sum.edges[row], next.edges[row]));
  }
  return sum;
}

/// Reduces every source into every destination. Of `warps` warps this is
/// number `warp`. Two slots are for two sources that add natively.
template <int Slots, int Rows, class Reducer, class List>
KINGPOST_INLINE void reduce_ragged_tiles(const Reducer& reducer, const List& list, int warp,
                                         int warps, std::uint32_t lead = 0) {
  using Tile = RaggedTile<Rows, Reducer::element_bytes>;
  constexpr std::size_t tile_bytes = row_offset(Rows);
  const std::size_t end = list.reduce_bytes;
  KINGPOST_NO_UNROLL
  for (std::size_t offset = warp * tile_bytes; offset < end; offset += warps * tile_bytes) {
    const Tile tile(static_cast<std::uint32_t>(smaller(end - offset, tile_bytes)), lead);
    typename Tile::Share result;
    if constexpr (Slots == 2) {
      result = add_two_ragged(reducer, tile, list.sources[0] + offset, list.sources[1] + offset);
    } else {
      result = fold_ragged<Slots>(reducer, tile, list, offset);
    }
    // In place, a lane overwrites what others have loaded.
    __syncwarp();
    KINGPOST_NO_UNROLL
    for (int i = 0; i < list.destination_count; ++i) {
      tile.store(list.destinations[i] + offset, result);
    }
  }
}

/// A Folding goes by value, or its callers would all keep it on the stack.
template <class List>
using Passed = std::conditional_t<std::is_same_v<List, Folding>, Folding, const List&>;

template <class Reducer, class PassedList>
KINGPOST_COLD void reduce_ragged(Reducer reducer, PassedList list, int warp, int warps) {
  if constexpr (!Reducer::reduces) {
    reduce_ragged_tiles<1, 8>(reducer, list, warp, warps);
  } else if constexpr (!Reducer::is_common) {
    reduce_ragged_tiles<1, 1>(reducer, list, warp, warps);
  } else if (list.source_count == 2 && reducer.adds_two_natively()) {
    reduce_ragged_tiles<2, 8>(reducer, list, warp, warps);
  } else {
    reduce_ragged_tiles<4, 2>(reducer, list, warp, warps);
  }
}

/// For one warp: the few bytes before or after an aligned body, an element a lane.
template <class Reducer, class PassedList>
KINGPOST_COLD void reduce_elements(Reducer reducer, PassedList list, std::size_t begin,
                                   std::size_t end) {
  using Element = Unsigned<Reducer::element_bytes>;
  constexpr int slots = Reducer::reduces && Reducer::is_common ? 8 : 1;
  KINGPOST_NO_UNROLL
  for (std::size_t offset = begin + lane_index() * sizeof(Element); offset < end;
       offset += warp_width * sizeof(Element)) {
    typename Reducer::Total total = {};
    KINGPOST_NO_UNROLL
    for (int first = 0; first < list.source_count; first += slots) {
      Element elements[slots];
      KINGPOST_UNROLL
      for (int slot = 0; slot < slots; ++slot) {
        elements[slot] = load_value<Element>(
            list.sources[smaller(first + slot, list.source_count - 1)] + offset);
      }
      KINGPOST_UNROLL
      for (int slot = 0; slot < slots; ++slot) {
        if (first + slot < list.source_count)
          fold(reducer, first + slot == 0, total, elements[slot]);
      }
    }
    const auto result = static_cast<Element>(reducer.finish(total));
    KINGPOST_NO_UNROLL
    for (int i = 0; i < list.destination_count; ++i) {
      store_value(list.destinations[i] + offset, result);
    }
  }
  __syncwarp();
}

KINGPOST_COLD void copy_ragged(const std::byte* source, std::byte* destination,
                               std::uint32_t bytes) {
  const struct {
    const std::byte* sources[1];
    std::byte* destinations[1];
    int source_count;
    int destination_count;
    std::size_t reduce_bytes;
  } list = {{source}, {destination}, 1, 1, bytes};
  reduce_ragged_tiles<1, 8>(Copier(), list, 0, 1, address_of(destination) % vector_bytes);
}

}  // namespace kingpost::detail
