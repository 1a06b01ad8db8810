// Counts a block's picks by expert, and numbers each among the block's picks of its expert. Tokens
// keep their order, so the numbers depend on neither timing nor the shape of a block.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/detail/warp.hpp"
#include "moe/placement.hpp"

namespace kingpost::detail::mixture {

/// The picks that a thread holds at once.
inline constexpr int held_picks = warp_width == 1 ? 2048 : 4;
inline constexpr int gpu_tile_picks = 4 * kernel_block_threads;

struct TallyScratch {
  /// [warp][expert]: first the warp's picks in a tile, and then those of the warps before it.
  alignas(16) std::uint16_t
      by_warp[(warp_width == 1 ? 1 : kernel_block_threads / warp_width) * expert_limit];
  /// The block's picks in earlier tiles.
  std::uint32_t earlier[expert_limit];
  /// The complement of the first bad token's number, or 0.
  std::uint64_t bad_token;
};

/// The picks of a block: those of whole tokens.
struct Stretch {
  int first_token;
  int end_token;

  template <class Team>
  KINGPOST_INLINE Stretch(const Team& block, const Picks& picks) {
    const int each = (picks.tokens + block.count() - 1) / block.count();
    first_token = smaller(block.index() * each, picks.tokens);
    end_token = smaller(first_token + each, picks.tokens);
  }
};

/// A bit for each of a word's bytes that is not zero.
KINGPOST_INLINE std::uint32_t nonzero_bytes(std::uint64_t word) {
  const auto of_half = [](std::uint32_t half) {
    constexpr std::uint32_t low_bits = 0x7f7f7f7f;
    // The top bit of each such byte, and then those four bits side by side.
    return ((((half & low_bits) + low_bits) | half) & ~low_bits) * 0x00204081 >> 28;
  };
  return of_half(static_cast<std::uint32_t>(word)) | of_half(word >> 32) << 4;
}

/// Calls `visit(expert)` for each that a token has in a dense map, in ascending order.
template <class Visit>
KINGPOST_INLINE void read_dense_row(const std::byte* row, int experts, Visit visit) {
  constexpr int batch = 8;
  const int whole = address_of(row) % 16 == 0 ? experts / 16 : 0;
  KINGPOST_NO_UNROLL
  for (int first = 0; first < whole; first += batch) {
    WordPair pairs[batch];
    KINGPOST_UNROLL
    for (int i = 0; i < batch; ++i) {
      pairs[i] = load_value<WordPair>(row + sizeof(WordPair) * smaller(first + i, whole - 1));
    }
    KINGPOST_UNROLL
    for (int i = 0; i < batch; i += 2) {
      const auto bits = [&](int j) {
        return first + j < whole ? nonzero_bytes(pairs[j].low) | nonzero_bytes(pairs[j].high) << 8
                                 : 0;
      };
      for (std::uint32_t set = bits(i) | bits(i + 1) << 16; set != 0; set &= set - 1) {
        visit(16 * (first + i) + static_cast<int>(lowest_bit(set)));
      }
    }
  }
  for (int expert = 16 * whole; expert < experts; ++expert) {
    if (row[expert] != std::byte{0}) visit(expert);
  }
}

/// Every thread of a block makes one and runs it.
template <class Team>
class Tally {
 public:
  KINGPOST_INLINE Tally(const Team& block, const Picks& picks, int experts, TallyScratch& scratch)
      : block_(block), picks_(picks), experts_(experts), scratch_(scratch), own_(block, picks) {}

  /// Fills `counts` by expert. Unless they are null, it fills `chosen` and `numbers` by pick, and a
  /// bad pick counts as none. It ends with a barrier, and returns whether all picks were good.
  KINGPOST_INLINE bool run(std::uint32_t* counts, std::int32_t* chosen, std::int32_t* numbers) {
    if (block_.thread() == 0) scratch_.bad_token = 0;
    on_threads(block_, experts_, [&](int expert) { counts[expert] = 0; });
    if (picks_.dense != nullptr) {
      block_.sync();
      read_dense_map(counts, chosen);
      block_.sync();
      if (chosen == nullptr) return scratch_.bad_token == 0;
    }
    const Integers indices = picks_.dense != nullptr ? Integers{chosen, false} : picks_.indices;
    const int end = own_.end_token * picks_.top_k;
    KINGPOST_NO_UNROLL
    for (int first = own_.first_token * picks_.top_k; first < end;
         first += block_.threads() * held_picks) {
      number_tile(indices, first, end, counts, chosen, numbers);
    }
    block_.sync();
    return scratch_.bad_token == 0;
  }

  /// After `run` has returned false.
  [[nodiscard]] KINGPOST_INLINE Fault fault() const {
    const auto token = static_cast<int>(~scratch_.bad_token);
    if (picks_.dense != nullptr) {
      int found = 0;
      read_dense_row(dense_row(token), experts_, [&](int /*expert*/) { ++found; });
      return {FaultKind::too_many_experts, token, 0, found, picks_.top_k};
    }
    int pick = token * picks_.top_k;
    while (pick + 1 < (token + 1) * picks_.top_k && is_good(picks_.indices[pick])) ++pick;
    return {FaultKind::bad_expert, token, 0, picks_.indices[pick], experts_};
  }

 private:
  [[nodiscard]] KINGPOST_INLINE bool is_good(std::int64_t expert) const {
    return expert >= -1 && expert < experts_;
  }
  [[nodiscard]] KINGPOST_INLINE const std::byte* dense_row(int token) const {
    return picks_.dense + static_cast<std::size_t>(token) * experts_;
  }
  KINGPOST_INLINE void blame(int token) const {
    fetch_max(&scratch_.bad_token, ~static_cast<std::uint64_t>(token));
  }

  /// Turns it into indices, or if there is no room for them only counts.
  KINGPOST_INLINE void read_dense_map(std::uint32_t* counts, std::int32_t* chosen) const {
    on_threads(block_, own_.end_token - own_.first_token, [&](int index) {
      const int token = own_.first_token + index;
      const int first = token * picks_.top_k;
      int found = 0;
      read_dense_row(dense_row(token), experts_, [&](int expert) {
        if (chosen == nullptr) add(&counts[expert], 1);
        if (chosen != nullptr && found < picks_.top_k) chosen[first + found] = expert;
        ++found;
      });
      if (found > picks_.top_k) blame(token);
      for (; chosen != nullptr && found < picks_.top_k; ++found) chosen[first + found] = -1;
    });
  }

  /// Each warp takes a run of the tile's picks.
  KINGPOST_INLINE void number_tile(Integers indices, int first, int end, std::uint32_t* counts,
                                   std::int32_t* chosen, std::int32_t* numbers) const {
    constexpr int run_picks = warp_width * held_picks;
    const int own_warp = warp_of(block_);
    const int run = first + own_warp * run_picks;
    const int rounds = smaller((end - run + warp_width - 1) / warp_width, held_picks);
    const int warps = smaller((end - first + run_picks - 1) / run_picks, warps_of(block_));
    const auto each_round = [&](auto visit) {
      KINGPOST_UNROLL
      for (int i = 0; i < held_picks; ++i) {
        if (i >= rounds) break;
        visit(i, run + i * warp_width + lane());
      }
    };
    std::int64_t given[held_picks];
    indices.typed([&]<class Index>(const Index* elements) {
      Index loaded[held_picks];
      each_round([&](int i, int pick) { loaded[i] = elements[smaller(pick, end - 1)]; });
      each_round([&](int i, int pick) { given[i] = pick < end ? loaded[i] : -1; });
    });
    std::uint16_t* const own = &scratch_.by_warp[std::ptrdiff_t{own_warp} * expert_limit];
    for (int expert = 8 * lane(); expert < experts_; expert += 8 * warp_width) {
      store_value(reinterpret_cast<std::byte*>(own + expert), WordPair{});
    }
    // This also puts the clearing of `bad_token` before any blame.
    block_.sync();

    int expert[held_picks];
    int number[held_picks];
    each_round([&](int i, int pick) {
      if (!is_good(given[i])) blame(pick / picks_.top_k);
      expert[i] = is_good(given[i]) ? static_cast<int>(given[i]) : -1;
      const Alike alike = find_alike(expert[i]);
      number[i] = expert[i] < 0 ? -1 : own[expert[i]] + alike.before;
      sync_warp();
      if (expert[i] >= 0 && alike.before == alike.count - 1) {
        own[expert[i]] = static_cast<std::uint16_t>(number[i] + 1);
      }
      sync_warp();
    });
    block_.sync();

    on_threads(block_, experts_, [&](int column) {
      std::uint32_t sum = 0;
      for (int warp = 0; warp < warps; ++warp) {
        std::uint16_t& cell = scratch_.by_warp[warp * expert_limit + column];
        const std::uint32_t count = cell;
        cell = static_cast<std::uint16_t>(sum);
        sum += count;
      }
      scratch_.earlier[column] = counts[column];
      counts[column] += sum;
    });
    block_.sync();

    each_round([&](int i, int pick) {
      if (chosen == nullptr || pick >= end) return;
      chosen[pick] = expert[i];
      numbers[pick] = expert[i] < 0 ? -1
                                    : static_cast<int>(scratch_.earlier[expert[i]]) +
                                          own[expert[i]] + number[i];
    });
    sync_warp();
  }

  Team block_;
  const Picks& picks_;
  int experts_;
  TallyScratch& scratch_;
  Stretch own_;
};

/// Calls `take(row, load(row))` for each row below `rows`, with many loads in flight.
template <class Load, class Take>
KINGPOST_INLINE void read_column(int rows, Load load, Take take) {
  constexpr int batch = 16;
  KINGPOST_NO_UNROLL
  for (int first = 0; first < rows; first += batch) {
    decltype(load(0)) values[batch] = {};
    KINGPOST_UNROLL
    for (int i = 0; i < batch; ++i) values[i] = load(smaller(first + i, rows - 1));
    KINGPOST_UNROLL
    for (int i = 0; i < batch; ++i) {
      if (first + i < rows) take(first + i, values[i]);
    }
  }
}

}  // namespace kingpost::detail::mixture
