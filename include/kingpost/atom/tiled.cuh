// What the GPU atoms share. Work is cut into tiles, and each warp moves whole tiles by itself, so
// an atom needs no barrier and the warps of a team hide each other's latency.
//
// A mechanism moves one aligned tile for a warp. It offers `batch_rows`, `copy_tile_bytes`,
// `begin`, `copy`, `drain`, and `Batch<Slots, Rows>`, which brings the same tile of several sources
// within the warp's reach. If its scratch needs an undoing before other use, it offers `close`.
#pragma once

#include <type_traits>

#include "kingpost/atom/ragged.cuh"

namespace kingpost::detail {

/// The copy of a mechanism that can only fetch: the warp stores the tile itself.
template <int Rows, class Mechanism>
KINGPOST_INLINE void copy_through_batch(Mechanism& mechanism, const std::byte* source,
                                        std::byte* destination, std::uint32_t bytes) {
  typename Mechanism::template Batch<1, Rows> batch(mechanism, bytes);
  batch.fetch(0, source);
  batch.wait();
  destination = lane_vector(destination);
  const int rows = lane_rows(bytes);
  KINGPOST_UNROLL
  for (int row = 0; row < Rows; ++row) {
    if (row < rows) store_vector(destination + row_offset(row), batch.get(0, row));
  }
}

template <class Mechanism>
class TiledAtom {
 public:
  /// The shared memory that each warp needs, aligned to 128 bytes.
  static constexpr std::uint32_t warp_scratch_bytes = Mechanism::scratch_bytes;

  KINGPOST_INLINE explicit TiledAtom(std::byte* warp_scratch) : mechanism_(warp_scratch) {}

  template <class Team, class Reducer>
  KINGPOST_INLINE void run(const Team& team, const Reducer& reducer, const WorkList& list) {
    std::uint32_t threads = team.threads();
    std::uint32_t thread = team.thread();
    // Otherwise the start values of every loop below are hoisted out of the caller's, and spill.
    compute_now(threads);
    compute_now(thread);
    const auto warp = static_cast<int>(thread / warp_width);
    const auto warps = static_cast<int>(threads / warp_width);
    mechanism_.begin();
    // The two start at opposite ends of the team, so that short ones run side by side.
    if (list.reduce_bytes != 0) reduce(warps - 1 - warp, warps, reducer, list);
    if (list.longest_bytes != 0) {
      copy(warp, warps, list.transfers + list.first_transfer, list.transfer_count,
           list.longest_bytes);
    }
    mechanism_.drain();
  }

  template <class Team>
  KINGPOST_INLINE void run(const Team& team, const Transfer& transfer) {
    constexpr std::size_t tile_bytes = Mechanism::copy_tile_bytes;
    mechanism_.begin();
    KINGPOST_NO_UNROLL
    for (std::size_t offset = team.thread() / warp_width * tile_bytes; offset < transfer.bytes;
         offset += team.threads() / warp_width * tile_bytes) {
      copy_tile(transfer, offset);
    }
    mechanism_.drain();
  }

  template <class Team, class Reducer>
  KINGPOST_INLINE void run(const Team& team, const Reducer& reducer, const Folding& folding) {
    mechanism_.begin();
    reduce(team.thread() / warp_width, team.threads() / warp_width, reducer, folding);
    mechanism_.drain();
  }

  KINGPOST_INLINE void close() {
    if constexpr (requires { mechanism_.close(); }) mechanism_.close();
  }

 private:
  /// Tiles are dealt out across the transfers first, so that all peers' links are busy at once.
  /// Each round starts one transfer later, so that no warp is left with the empty ones.
  KINGPOST_INLINE void copy(int warp, int warps, const Transfer* transfers, int count,
                            std::size_t longest) {
    // Exact for the small numbers below, and a fraction of an integer division's latency.
    const float reciprocal = __fdividef(1, static_cast<float>(count));
    const auto quotient = [&](int value) {
      return static_cast<int>((static_cast<float>(value) + 0.5F) * reciprocal);
    };
    std::uint32_t round = 0;
    KINGPOST_NO_UNROLL
    for (int index = warp;; index += warps) {
      const int rounds = quotient(index);
      round += rounds;
      index -= rounds * count;
      const std::size_t offset = std::size_t{round} * Mechanism::copy_tile_bytes;
      if (offset >= longest) return;
      const int turned = index + static_cast<int>(round % 256);
      const Transfer transfer = transfers[turned - quotient(turned) * count];
      if (offset < transfer.bytes && transfer.source != transfer.destination) {
        copy_tile(transfer, offset);
      }
    }
  }

  KINGPOST_INLINE void copy_tile(const Transfer& transfer, std::size_t offset) {
    const auto bytes = static_cast<std::uint32_t>(
        smaller<std::size_t>(transfer.bytes - offset, Mechanism::copy_tile_bytes));
    if ((address_of(transfer.source) | address_of(transfer.destination) | bytes) % vector_bytes ==
        0) {
      mechanism_.copy(transfer.source + offset, transfer.destination + offset, bytes);
    } else {
      copy_ragged(transfer.source + offset, transfer.destination + offset, bytes);
    }
  }

  /// The bytes of a reduction that are whole aligned vectors in all its buffers.
  struct Body {
    std::size_t begin;
    std::size_t end;
  };

  template <class List>
  KINGPOST_INLINE static Body aligned_body(const List& list) {
    // Rows that start on this boundary fill whole sectors.
    constexpr std::uint32_t boundary_bytes = 64;
    const auto first = static_cast<std::uint32_t>(address_of(list.destinations[0]));
    std::uint32_t differences = 0;
    KINGPOST_NO_UNROLL
    for (int i = static_cast<int>(lane_index());
         i < larger(list.source_count, list.destination_count); i += warp_width) {
      if (i < list.source_count) differences |= address_of(list.sources[i]) ^ first;
      if (i < list.destination_count) differences |= address_of(list.destinations[i]) ^ first;
    }
    if (!all_in_warp(differences % vector_bytes == 0)) return {};
    const std::size_t begin = smaller<std::size_t>(
        first % vector_bytes == 0 ? 0 : -first % boundary_bytes, list.reduce_bytes);
    return {begin, list.reduce_bytes - (list.reduce_bytes - begin) % vector_bytes};
  }

  /// A batch is many rows of few sources, or few rows of many.
  template <class Reducer, class List>
  KINGPOST_INLINE void reduce(int warp, int warps, const Reducer& reducer, const List& list) {
    const Body body = aligned_body(list);
    if (body.end - body.begin != list.reduce_bytes) [[unlikely]] {
      if (body.end == 0) {
        reduce_ragged<Reducer, Passed<List>>(reducer, list, warp, warps);
        return;
      }
      // The two ends of a body go to the warps that have the least of it.
      if (warp == larger(warps - 2, 0)) {
        reduce_elements<Reducer, Passed<List>>(reducer, list, 0, body.begin);
      }
      if (warp == warps - 1) {
        reduce_elements<Reducer, Passed<List>>(reducer, list, body.end, list.reduce_bytes);
      }
    }
    constexpr int rows = Mechanism::batch_rows;
    if constexpr (!Reducer::reduces) {
      reduce_tiles<1, 8, false>(warp, warps, reducer, list, body);
    } else if constexpr (!Reducer::is_common) {
      reduce_tiles<4, 1, true>(warp, warps, reducer, list, body);
    } else if (list.source_count == 2 && reducer.adds_two_natively()) {
      reduce_tiles<2, rows / 2, false>(warp, warps, reducer, list, body);
    } else if (list.source_count <= 4) {
      reduce_tiles<4, rows / 4, false>(warp, warps, reducer, list, body);
    } else {
      reduce_tiles<8, rows / 8, true>(warp, warps, reducer, list, body);
    }
  }

  /// `Batches`: whether there can be more sources than slots.
  template <int Slots, int Rows, bool Batches, class Reducer, class List>
  KINGPOST_INLINE void reduce_tiles(int warp, int warps, const Reducer& reducer, const List& list,
                                    Body body) {
    constexpr std::size_t tile_bytes = row_offset(Rows);
    KINGPOST_NO_UNROLL
    for (std::size_t offset = body.begin + warp * tile_bytes; offset < body.end;
         offset += warps * tile_bytes) {
      const auto bytes = static_cast<std::uint32_t>(smaller(body.end - offset, tile_bytes));
      if constexpr (Batches) {
        reduce_in_batches<Slots, Rows>(reducer, list, offset, bytes);
      } else {
        reduce_at_once<Slots, Rows>(reducer, list, offset, bytes);
      }
    }
  }

  template <int Slots, int Rows, class List>
  KINGPOST_INLINE auto fetch(const List& list, int first, std::size_t offset, std::uint32_t bytes) {
    typename Mechanism::template Batch<Slots, Rows> batch(mechanism_, bytes);
    // A Folding's table may be in global memory, and no load of it can pass a fetch.
    constexpr bool looks_ahead = std::is_same_v<List, Folding>;
    const std::byte* sources[Slots];
    KINGPOST_UNROLL
    for (int slot = 0; looks_ahead && slot < Slots; ++slot) {
      sources[slot] = list.sources[smaller(first + slot, list.source_count - 1)];
    }
    KINGPOST_UNROLL
    for (int slot = 0; slot < Slots; ++slot) {
      if (slot == 0 || Slots == 2 || first + slot < list.source_count) {
        batch.fetch(slot, (looks_ahead ? sources[slot] : list.sources[first + slot]) + offset);
      }
    }
    batch.wait();
    return batch;
  }

  template <int Slots, int Rows, class Reducer, class List>
  KINGPOST_INLINE void reduce_at_once(const Reducer& reducer, const List& list, std::size_t offset,
                                      std::uint32_t bytes) {
    const int sources = list.source_count;
    const auto batch = fetch<Slots, Rows>(list, 0, offset, bytes);
    Vector results[Rows];
    KINGPOST_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vector first = batch.get(0, row);
      if constexpr (Slots == 2) {
        const Vector second = batch.get(1, row);
        results[row] = {reducer.add_two(first.low, second.low),
                        reducer.add_two(first.high, second.high)};
      } else {
        typename Reducer::Total low = reducer.start(first.low);
        typename Reducer::Total high = reducer.start(first.high);
        KINGPOST_UNROLL
        for (int slot = 1; slot < Slots; ++slot) {
          if (slot >= sources) break;
          const Vector next = batch.get(slot, row);
          reducer.add(low, next.low);
          reducer.add(high, next.high);
        }
        results[row] = {reducer.finish(low), reducer.finish(high)};
      }
    }
    store(list, offset, bytes, results);
  }

  template <int Slots, int Rows, class Reducer, class List>
  KINGPOST_INLINE void reduce_in_batches(const Reducer& reducer, const List& list,
                                         std::size_t offset, std::uint32_t bytes) {
    const int sources = list.source_count;
    typename Reducer::Total totals[Rows][2] = {};
    KINGPOST_NO_UNROLL
    for (int first = 0; first < sources; first += Slots) {
      const auto batch = fetch<Slots, Rows>(list, first, offset, bytes);
      KINGPOST_UNROLL
      for (int slot = 0; slot < Slots; ++slot) {
        if (slot > 0 && first + slot >= sources) break;
        KINGPOST_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Vector next = batch.get(slot, row);
          fold(reducer, slot == 0 && first == 0, totals[row][0], next.low);
          fold(reducer, slot == 0 && first == 0, totals[row][1], next.high);
        }
      }
    }
    Vector results[Rows];
    KINGPOST_UNROLL
    for (int row = 0; row < Rows; ++row) {
      results[row] = {reducer.finish(totals[row][0]), reducer.finish(totals[row][1])};
    }
    store(list, offset, bytes, results);
  }

  template <int Rows, class List>
  KINGPOST_INLINE static void store(const List& list, std::size_t offset, std::uint32_t bytes,
                                    const Vector (&results)[Rows]) {
    const int rows = lane_rows(bytes);
    KINGPOST_NO_UNROLL
    for (int i = 0; i < list.destination_count; ++i) {
      std::byte* const out = lane_vector(list.destinations[i] + offset);
      KINGPOST_UNROLL
      for (int row = 0; row < Rows; ++row) {
        if (row < rows) store_vector(out + row_offset(row), results[row]);
      }
    }
  }

  Mechanism mechanism_;
};

}  // namespace kingpost::detail
