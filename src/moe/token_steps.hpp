// Dispatch and combine. A route gives each pick its rank and its row there, so dispatch stores rows
// straight into their places, and combine reads them from there.
#pragma once

#include <cstddef>
#include <cstdint>

#include "moe/pieces.hpp"
#include "moe/round.hpp"

namespace kingpost::detail::mixture {

/// The rows on the experts' side of a call.
struct ExpertRows {
  /// The caller's. They are only read in a combine.
  std::byte* values;
  std::byte* scales;
  /// For the ranks whose own lie in no window. Scales start `scales_offset` bytes in.
  Pieces staging;
  std::size_t scales_offset;
  std::uint32_t capacity;
  std::uint32_t row_bytes;
  std::uint32_t scale_bytes;
  DataType type;
};

struct TokenScratch {
  Addresses addresses;
  bool is_staged[max_ranks];
};

/// What both steps share. Every thread of a block makes one.
template <class Team>
class RowFinder {
 public:
  KINGPOST_INLINE RowFinder(const Round<Team>& round, const Team& block, const ExpertRows& rows,
                            TokenScratch& scratch)
      : round_(round), block_(block), rows_(rows), scratch_(scratch) {}

  /// As Round::meet. Afterwards every rank has addresses, and `alignment` covers them.
  KINGPOST_INLINE bool meet(bool good, std::uint32_t stamp) {
    Addresses& addresses = scratch_.addresses;
    if (!round_.meet(good, stamp, addresses)) return false;
    const bool aligned =
        block_.all(on_first_threads(block_, round_.size(),
                                    [&](int peer) {
                                      scratch_.is_staged[peer] = addresses.first[peer] == nullptr;
                                      if (scratch_.is_staged[peer]) {
                                        addresses.first[peer] = rows_.staging.of(peer);
                                        addresses.second[peer] =
                                            rows_.staging.of(peer) + rows_.scales_offset;
                                      }
                                      alignment_ |= address_of(addresses.first[peer]);
                                      return true;
                                    }) &&
                   alignment_ % 16 == 0);
    alignment_ = aligned ? 0 : 1;
    return true;
  }

  /// Zero in the low bits that are zero in every row's address.
  [[nodiscard]] KINGPOST_INLINE std::uintptr_t alignment() const {
    return alignment_ | rows_.row_bytes;
  }

  /// False for a pick of no expert. It also keeps a route that was overwritten within the buffers.
  [[nodiscard]] KINGPOST_INLINE bool exists(std::int32_t target) const {
    return rank_of(target) < static_cast<std::uint32_t>(round_.size()) &&
           row_of(target) < rows_.capacity;
  }
  [[nodiscard]] KINGPOST_INLINE std::byte* values(std::int32_t target) const {
    return scratch_.addresses.first[rank_of(target)] + row_of(target) * rows_.row_bytes;
  }
  [[nodiscard]] KINGPOST_INLINE std::byte* scales(std::int32_t target) const {
    return scratch_.addresses.second[rank_of(target)] + row_of(target) * rows_.scale_bytes;
  }

  /// The rows up to the end of a slot.
  [[nodiscard]] KINGPOST_INLINE std::size_t end_of(const RouteView& route, int slot) const {
    return slot < 0 ? 0 : smaller(static_cast<std::uint32_t>(route.ends[slot]), rows_.capacity);
  }

 private:
  KINGPOST_INLINE static std::uint32_t rank_of(std::uint32_t target) { return target >> row_bits; }
  KINGPOST_INLINE static std::size_t row_of(std::uint32_t target) { return target & row_mask; }

  const Round<Team>& round_;
  Team block_;
  const ExpertRows& rows_;
  TokenScratch& scratch_;
  std::uintptr_t alignment_ = 0;
};

/// Calls `visit(token, offset)` for each tile of each token's row, on one warp of the grid.
template <class AnyTile, class Team, class Visit>
KINGPOST_INLINE void on_row_tiles(const Team& block, int tokens, std::uint32_t row_bytes,
                                  Visit visit) {
  const std::uint32_t tiles = (row_bytes + AnyTile::bytes - 1) / AnyTile::bytes;
  on_grid_warps(block, std::size_t{tiles} * tokens, [&](std::size_t tile) {
    const std::size_t token = tile / tiles;
    visit(token, static_cast<std::uint32_t>(tile - token * tiles) * AnyTile::bytes);
  });
}

/// Calls `visit(Format{})` for one of the three types that can be weighted.
template <class Visit>
KINGPOST_INLINE void with_format(DataType type, Visit visit) {
  if (type == DataType::bfloat16) {
    visit(BFloat16{});
  } else if (type == DataType::float16) {
    visit(Float16{});
  } else {
    visit(Native<float>{});
  }
}

struct DispatchStep {
  RouteView route;
  ExpertRows out;
  const std::byte* x;
  const std::byte* scales;
  const float* weights;
  bool pads;

  using Scratch = TokenScratch;

  template <class Team>
  KINGPOST_INLINE bool run(const Workspace& workspace, const Call& call, const Team& block,
                           Scratch& scratch) const {
    const Round round(workspace, call, block);
    const RouteHead head = *route.head;
    RowFinder finder(round, block, out, scratch);
    const std::size_t rows = finder.end_of(route, route.slots - 1);
    if (!finder.meet(round.greet(route, head), head.stamp)) return round.leave(false);

    send_rows(block, finder);
    if (out.scale_bytes != 0) {
      send<std::uint32_t>(block, finder, scales, out.scale_bytes,
                          [&](std::int32_t target) { return finder.scales(target); });
    }
    if (pads) clear_padding(block, finder, round.rank());
    round.post(1);
    if (!scratch.is_staged[round.rank()]) return round.leave(round.await_twins(1));

    if (!round.await_all(1, [](int /*peer*/) { return true; })) return round.leave(false);
    const std::byte* const staging = out.staging.of(round.rank());
    copy(block, staging, rows * out.row_bytes, out.values);
    copy(block, staging + out.scales_offset, rows * out.scale_bytes, out.scales);
    return round.leave(true);
  }

 private:
  template <class Team>
  KINGPOST_INLINE void send_rows(const Team& block, const RowFinder<Team>& finder) const {
    const std::uintptr_t bits = finder.alignment() | address_of(x);
    if (weights == nullptr) {
      with_unit(bits, [&]<class Unit>(Unit /*width*/) {
        send<Unit>(block, finder, x, out.row_bytes,
                   [&](std::int32_t target) { return finder.values(target); });
      });
      return;
    }
    with_format(out.type, [&]<class Format>(Format /*type*/) {
      if (bits % 16 == 0) {
        send_weighted<Format, 16 / sizeof(typename Format::Stored)>(block, finder);
      } else {
        send_weighted<Format, 1>(block, finder);
      }
    });
  }

  /// Reads each tile of a token's row once, and calls `store(tile, pick, target, offset)` for each
  /// of the token's picks.
  template <class AnyTile, class Team, class Store>
  KINGPOST_INLINE void deal(const Team& block, const RowFinder<Team>& finder, const std::byte* rows,
                            std::uint32_t row_bytes, Store store) const {
    on_row_tiles<AnyTile>(
        block, route.tokens, row_bytes, [&](std::size_t token, std::uint32_t offset) {
          AnyTile tile = {};
          tile.load(rows + token * row_bytes + offset, row_bytes - offset);
          KINGPOST_NO_UNROLL
          for (std::size_t pick = token * route.top_k; pick < (token + 1) * route.top_k; ++pick) {
            const std::int32_t target = route.targets[pick];
            if (finder.exists(target)) store(tile, pick, target, offset);
          }
        });
  }

  template <class Unit, class Team, class Locate>
  KINGPOST_INLINE void send(const Team& block, const RowFinder<Team>& finder, const std::byte* rows,
                            std::uint32_t row_bytes, Locate locate) const {
    using Held = Tile<Unit, 4>;
    deal<Held>(
        block, finder, rows, row_bytes,
        [&](const Held& tile, std::size_t /*pick*/, std::int32_t target, std::uint32_t offset) {
          tile.store(locate(target) + offset, row_bytes - offset);
        });
  }

  template <class Format, int Count, class Team>
  KINGPOST_INLINE void send_weighted(const Team& block, const RowFinder<Team>& finder) const {
    using Held = Tile<PieceOf<Format, Count>, 4>;
    deal<Held>(block, finder, x, out.row_bytes,
               [&](const Held& tile, std::size_t pick, std::int32_t target, std::uint32_t offset) {
                 const float weight = weights[pick];
                 std::byte* const to = finder.values(target) + offset;
                 Held::each(out.row_bytes - offset, [&](int i, std::uint32_t at) {
                   Floats<Count> wide = widen<Format, Count>(tile.at[i]);
                   KINGPOST_UNROLL
                   for (float& value : wide.at) value = exact_multiply(value, weight);
                   store_value(to + at, narrow<Format>(wide));
                 });
               });
  }

  template <class Team>
  KINGPOST_INLINE void clear_padding(const Team& block, const RowFinder<Team>& finder,
                                     int rank) const {
    const auto clear = [](std::byte* begin, const std::byte* end) {
      with_unit(address_of(begin) | address_of(end), [&]<class Unit>(Unit zero) {
        for (std::byte* at = begin + lane() * sizeof zero; at < end;
             at += warp_width * sizeof zero) {
          store_value(at, zero);
        }
      });
    };
    on_grid_warps(block, route.slots, [&](int slot) {
      const std::size_t end = finder.end_of(route, slot);
      const std::size_t first = smaller(
          finder.end_of(route, slot - 1) + static_cast<std::uint32_t>(route.counts[slot]), end);
      const auto target = [&](std::size_t row) {
        return rank << row_bits | static_cast<std::int32_t>(row);
      };
      clear(finder.values(target(first)), finder.values(target(end)));
      if (out.scale_bytes != 0) clear(finder.scales(target(first)), finder.scales(target(end)));
    });
  }
};

struct CombineStep {
  RouteView route;
  ExpertRows rows;
  const float* weights;
  std::byte* out;
  std::byte* picked;

  using Scratch = TokenScratch;

  template <class Team>
  KINGPOST_INLINE bool run(const Workspace& workspace, const Call& call, const Team& block,
                           Scratch& scratch) const {
    const Round round(workspace, call, block);
    const RouteHead head = *route.head;
    RowFinder finder(round, block, rows, scratch);
    const std::size_t used = finder.end_of(route, route.slots - 1);
    // Peers left this rank's buffer before its last call ended, so staging need not wait for them.
    const bool good = round.greet(route, head);
    if (call.input_place.views == nullptr && block.all(good)) {
      std::byte* const staging = rows.staging.of(round.rank());
      copy(block, rows.values, used * rows.row_bytes, staging);
      copy(block, rows.scales, used * rows.scale_bytes, staging + rows.scales_offset);
      round.post(1);
    }
    if (!finder.meet(good, head.stamp) ||
        !round.await_all(1, [&](int peer) { return scratch.is_staged[peer]; })) {
      return round.leave(false);
    }

    const bool aligned = (finder.alignment() | address_of(out) | address_of(picked)) % 16 == 0;
    if (rows.type == DataType::float8_e4m3) {
      const bool whole = aligned && rows.row_bytes / (rows.scale_bytes / 4) % 8 == 0;
      whole ? sum<Float8E4M3, BFloat16, 8>(block, finder)
            : sum<Float8E4M3, BFloat16, 1>(block, finder);
    } else {
      with_format(rows.type, [&]<class Format>(Format /*type*/) {
        aligned ? sum<Format, Format, 16 / sizeof(typename Format::Stored)>(block, finder)
                : sum<Format, Format, 1>(block, finder);
      });
    }
    // A flag tells a peer that it may reuse its rows. Step 1's release must not be overtaken, and
    // it is not: the same thread stores both to the same word.
    round.post_after_loads(2);
    return round.leave(round.await_twins(2));
  }

 private:
  template <class In, class Out, int Count, class Team>
  KINGPOST_INLINE void sum(const Team& block, const RowFinder<Team>& finder) const {
    using Held = Tile<PieceOf<In, Count>, 1>;
    constexpr bool is_scaled = sizeof(typename In::Stored) == 1;
    constexpr int growth = is_scaled ? sizeof(typename Out::Stored) : 1;
    // The picks whose loads are in flight together.
    constexpr int batch = warp_width == 1 ? 1 : Count == 1 ? 2 : 8;
    const std::uint32_t scaled_bytes = is_scaled ? rows.row_bytes / (rows.scale_bytes / 4) : 1;

    on_row_tiles<Held>(
        block, route.tokens, rows.row_bytes, [&](std::size_t token, std::uint32_t offset) {
          const std::uint32_t left = rows.row_bytes - offset;
          const std::size_t end = (token + 1) * route.top_k;
          Floats<Count> sums[Held::depth] = {};
          KINGPOST_NO_UNROLL
          for (std::size_t first = token * route.top_k; first < end; first += batch) {
            std::int32_t targets[batch];
            float factors[batch];
            Held tiles[batch] = {};
            float scales[batch][Held::depth] = {};
            KINGPOST_UNROLL
            for (int k = 0; k < batch; ++k) {
              targets[k] = first + k < end ? route.targets[first + k] : -1;
              factors[k] = first + k < end && weights != nullptr ? weights[first + k] : 1;
            }
            KINGPOST_UNROLL
            for (int k = 0; k < batch; ++k) {
              if (!finder.exists(targets[k])) continue;
              tiles[k].load(finder.values(targets[k]) + offset, left);
              Held::each(is_scaled ? left : 0, [&](int i, std::uint32_t at) {
                scales[k][i] = load_value<float>(finder.scales(targets[k]) +
                                                 (offset + at) / scaled_bytes * sizeof(float));
              });
            }
            KINGPOST_UNROLL
            for (int k = 0; k < batch; ++k) {
              if (!is_scaled && picked != nullptr && first + k < end) {
                tiles[k].store(picked + (first + k) * rows.row_bytes + offset, left);
              }
              Held::each(finder.exists(targets[k]) ? left : 0, [&](int i, std::uint32_t /*at*/) {
                const Floats<Count> wide = widen<In, Count>(tiles[k].at[i]);
                KINGPOST_UNROLL
                for (int j = 0; j < Count; ++j) {
                  const float value =
                      is_scaled ? exact_multiply(wide.at[j], scales[k][i]) : wide.at[j];
                  sums[i].at[j] = exact_add(sums[i].at[j], exact_multiply(value, factors[k]));
                }
              });
            }
          }
          Held::each(left, [&](int i, std::uint32_t at) {
            store_value(out + (token * rows.row_bytes + offset + at) * growth,
                        narrow<Out>(sums[i]));
          });
        });
  }
};

}  // namespace kingpost::detail::mixture
