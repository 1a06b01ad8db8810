// The steps of a linear layer on some of its strips, which lie in the device's own memory.
#pragma once

#include "offload/strip_product.hpp"

namespace kingpost::detail::offload {

struct DenseCall {
  Operands operands;
  int tokens;
  /// [tokens][all the matrix's rows]
  std::uint16_t* out;
};

/// A block for each strip and 8 tokens.
template <class Format>
struct DenseProduct : DenseCall {
  using Product = StripProduct<Format, 1>;
  using Scratch = typename Product::Scratch;
  static constexpr int resident_blocks = 4;

  template <class Team>
  KINGPOST_INLINE void run(const Team& team, Scratch& scratch) const {
    admit_next_kernel();
    const int tiles = (tokens - 1) / Product::tokens + 1;
    const int first = team.index() % tiles * Product::tokens;
    const int rows = operands.layout.rows;
    Product(operands, smaller(tokens - first, int{Product::tokens}))
        .run(
            team, scratch, operands.strips.first + team.index() / tiles,
            [&](int token) { return first + token; },
            [&](int token, int row, float sum, float next) {
              const std::size_t place = first + token;
              store_sums<Format>(out + place * rows, rows, row, sum, next);
            });
  }
};

struct ExpansionCall {
  Layout layout;
  Strips strips;
  /// The strips' rows, each with the columns of whole blocks.
  std::uint16_t* out;
};

/// Turns strips into an ordinary matrix. A warp for each block of weights.
template <class Format>
struct Expansion : ExpansionCall {
  struct Scratch {};
  static constexpr int resident_blocks = 4;

  template <class Team>
  KINGPOST_INLINE void run(const Team& team, Scratch& /*scratch*/) const {
    admit_next_kernel();
    const std::size_t steps = layout.steps();
    on_warps(team, step_warps, [&](int warp) {
      const std::size_t job = static_cast<std::size_t>(team.index()) * step_warps + warp;
      if (job >= steps * strips.count) return;
      const int strip = static_cast<int>(job / steps);
      const int step = static_cast<int>(job % steps);
      const Lanes<Fragments> weights =
          StripReader(layout, strips, strips.first + strip).read<Format>(step);
      each_lane([&](int lane) {
        KINGPOST_UNROLL
        for (int i = 0; i < 4; ++i) {
          // The eight neighbours that start at this weight.
          const int weight = i / 2 * 16 + i % 2 * 2;
          const Quad* const two = weights[lane].products + weight / 8;
          const Quad eight = {two[0].at[i % 2], two[0].at[i % 2 + 2], two[1].at[i % 2],
                              two[1].at[i % 2 + 2]};
          const std::size_t row = strip * strip_rows + row_of(lane, weight);
          std::uint16_t* const to =
              out + (row * steps + step) * block_columns + column_of(lane, weight);
          store_value(reinterpret_cast<std::byte*>(to), eight);
        }
      });
    });
  }
};

}  // namespace kingpost::detail::offload
