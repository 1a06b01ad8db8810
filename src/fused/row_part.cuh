// A warp's part of a row in the fused norm. It stays in registers from the sum to the output.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "fused/norm_call.hpp"
#include "kingpost/atom/reducer.hpp"
#include "kingpost/atom/vector.cuh"
#include "kingpost/detail/team.cuh"
#include "kingpost/protocol/call.hpp"

namespace kingpost::detail {

/// Up to a word at any address. They are not inlined, which keeps the general kernels small.
KINGPOST_COLD std::uint64_t load_ragged(const std::byte* address, std::uint32_t bytes) {
  return bytes == 8 && address_of(address) % 8 == 0 ? load_word(address)
                                                    : load_bytes(address, bytes);
}
KINGPOST_COLD void store_ragged(std::byte* address, std::uint32_t bytes, std::uint64_t word) {
  if (bytes == 8 && address_of(address) % 8 == 0) {
    store_word(address, word);
  } else {
    store_bytes(address, bytes, word);
  }
}

/// A call would spill the row.
struct InlineDivide {
  KINGPOST_INLINE float operator()(float a, float b) const {
    asm("div.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
};

/// Adds each of the `Count` values over the warp's lanes, and then the results, all as a tree over
/// neighbours. Each round halves the values that a lane holds, so it takes few shuffles.
template <int Count>
KINGPOST_INLINE float sum_tree(float (&values)[Count]) {
  const std::uint32_t lane = lane_index();
  KINGPOST_UNROLL
  for (int distance = 1; distance < Count; distance *= 2) {
    const bool upper = (lane & distance) != 0;
    KINGPOST_UNROLL
    for (int i = 0; i < Count / distance / 2; ++i) {
      const float given = upper ? values[2 * i] : values[2 * i + 1];
      values[i] = exact_add(upper ? values[2 * i + 1] : values[2 * i],
                            __shfl_xor_sync(~0U, given, distance));
    }
  }
  float total = values[0];
  KINGPOST_UNROLL
  for (int distance = Count; distance < warp_width; distance *= 2) {
    total = exact_add(total, __shfl_xor_sync(~0U, total, distance));
  }
  // A lane's low bits now say whose sum it has.
  KINGPOST_UNROLL
  for (int distance = 1; distance < Count; distance *= 2) {
    total = exact_add(total, __shfl_xor_sync(~0U, total, distance));
  }
  return total;
}

/// Passes the sums of a row's parts between warps of one block.
class SharedSums {
 public:
  /// Two sets of a float for each warp of the block.
  using Storage = float[2][warp_width];

  /// `slot` counts the block's rows under way, each of which has `warps` consecutive warps.
  KINGPOST_INLINE SharedSums(Storage& storage, std::uint32_t slot, std::uint32_t warps)
      : sums_(&storage[0][std::size_t{slot} * warps]),
        team_(0, static_cast<int>(warps) * warp_width, 0, 1, static_cast<int>(1 + slot)) {}

  /// Gives lane i the sum of part i, and calls `meanwhile` while the sums travel. False, for all of
  /// the row's warps, if one is not `sound`.
  template <class Meanwhile>
  KINGPOST_INLINE bool exchange(std::uint32_t /*row*/, std::uint32_t part, float& sum, bool sound,
                                Meanwhile meanwhile) {
    meanwhile();
    if (team_.threads() == warp_width) return all_in_warp(sound);
    // A warp can be one row ahead of another at most, so two sets suffice.
    set_ ^= warp_width;
    if (lane_index() == 0) sums_[set_ + part] = sum;
    sound = team_.all(sound);
    if (lane_index() * warp_width < team_.threads()) sum = sums_[set_ + lane_index()];
    return sound;
  }

 private:
  float* sums_;
  WarpsTeam team_;
  std::uint32_t set_ = 0;
};

/// A lane has up to `Held` pieces of `Words` words. `Aligned`: all of them lie on whole pieces.
template <class Format, int Words, int Held, bool Aligned>
class RowPart {
 public:
  static constexpr int held = Held;
  static constexpr std::uint32_t piece_bytes = 8 * Words;
  static constexpr std::uint32_t stride_bytes = piece_bytes * warp_width;
  using Summer = Reducer<Format, FixedOperator<Op::sum>>;
  using Piece = std::uint64_t[Words];
  using Pieces = Piece[Held];

  KINGPOST_INLINE RowPart(const Call& call, const NormCall& norm, std::uint32_t part)
      : call_(call),
        norm_(norm),
        part_(part),
        column_(part * norm.shape.held * stride_bytes + lane_index() * piece_bytes),
        end_(smaller((part + 1) * norm.shape.held * stride_bytes, norm.row_bytes)) {}

  /// The offset in a row of this lane's first piece.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t column() const { return column_; }
  [[nodiscard]] KINGPOST_INLINE bool has(int piece) const {
    return column_ + piece * stride_bytes < end_;
  }
  KINGPOST_INLINE static Summer summer() { return Summer(FixedOperator<Op::sum>()); }

  template <class Byte>
  KINGPOST_INLINE Byte* row_of(Byte* buffer, std::uint32_t row) const {
    return buffer + std::size_t{row} * norm_.row_bytes;
  }

  /// A piece's offset in the row. Aligned pieces past the end repeat the last, so that their loads
  /// need no condition. They count for nothing.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t offset(int piece) const {
    return smaller(column_ + piece * stride_bytes, Aligned ? end_ - piece_bytes : end_);
  }

  /// `address` is that of the piece. Other than aligned ones, it is zero past the row's end.
  KINGPOST_INLINE void load(const std::byte* address, int piece, Piece& words) const {
    if constexpr (!Aligned) {
      KINGPOST_UNROLL
      for (int word = 0; word < Words; ++word)
        words[word] = load_ragged(address + std::ptrdiff_t{8} * word, bytes_of_word(piece, word));
    } else if constexpr (Words == 1) {
      words[0] = load_word(address);
    } else {
      const Vector vector = load_vector(address);
      words[0] = vector.low;
      words[1] = vector.high;
    }
  }

  KINGPOST_INLINE void load_row(const std::byte* row, Pieces& pieces) const {
    KINGPOST_UNROLL
    for (int piece = 0; piece < Held; ++piece) load(row + offset(piece), piece, pieces[piece]);
  }

  /// After the wait for the previous kernel.
  KINGPOST_INLINE void load_constants() {
    if (keeps_weights) load_row(norm_.weight, weights_);
    if (norm_.scale != nullptr) scale_ = *norm_.scale;
  }

  KINGPOST_INLINE void load_residual(std::uint32_t row, Pieces& pieces) const {
    load_row(row_of(norm_.residual, row), pieces);
  }

  /// Brings the warp's part of a row into the L2 cache, a line for each lane.
  KINGPOST_INLINE void prefetch(const std::byte* buffer, std::uint32_t row) const {
    constexpr std::uint32_t cache_line_bytes = 128;
    const std::uint32_t column = column_ + lane_index() * (cache_line_bytes - piece_bytes);
    if (column < end_) asm volatile("prefetch.global.L2 [%0];" ::"l"(row_of(buffer, row) + column));
  }

  /// For all of the row's warps. `values` is the residual, and `arrived` whether `sums` came.
  template <class Exchange>
  KINGPOST_INLINE bool normalize(std::uint32_t row, Pieces& values, const Pieces& sums,
                                 bool arrived, Exchange& exchange) const {
    __syncwarp();
    float squares[Held];
    KINGPOST_UNROLL
    for (int piece = 0; piece < Held; ++piece) {
      KINGPOST_UNROLL
      for (int word = 0; word < Words; ++word) {
        values[piece][word] = summer().add_two(sums[piece][word], values[piece][word]);
      }
      squares[piece] = has(piece) ? sum_of_squares(values[piece]) : 0;
    }
    Pieces weights;
    get_weights(weights);
    float totals[1] = {sum_tree(squares)};
    const bool sound = exchange.exchange(row, part_, totals[0], arrived,
                                         [&] { store_row(row_of(norm_.residual, row), values); });
    if (!sound) return false;
    KINGPOST_UNROLL
    for (Piece& piece : values) {
      // Otherwise the row is kept as floats too, in twice the registers.
      KINGPOST_UNROLL
      for (std::uint64_t& word : piece) asm volatile("" : "+l"(word));
    }
    if (lane_index() >= norm_.shape.warps) totals[0] = 0;
    const Reducer<Format, ScaledSum> scaler(
        Reduction{.scale = norm_.factor(sum_tree(totals), InlineDivide())});
    KINGPOST_UNROLL
    for (int piece = 0; piece < Held; ++piece) {
      KINGPOST_UNROLL
      for (int word = 0; word < Words; ++word) {
        values[piece][word] =
            multiply(scaler.finish(scaler.start(values[piece][word])), weights[piece][word]);
      }
    }
    if (norm_.output_type == DataType::float8_e4m3) {
      store_quantized<Float8E4M3>(row, values);
    } else if (norm_.output_type == DataType::float8_e5m2) {
      store_quantized<Float8E5M2>(row, values);
    } else {
      store_row(row_of(call_.output, row), values);
    }
    return true;
  }

 private:
  static constexpr int word_elements = Summer::word_elements;
  /// Longer parts need the registers while they load, and take their weights from the L1 cache.
  static constexpr bool keeps_weights = Words == 1 || !Aligned;

  KINGPOST_INLINE void get_weights(Pieces& weights) const {
    KINGPOST_UNROLL
    for (int piece = 0; piece < Held; ++piece) {
      if constexpr (keeps_weights) {
        KINGPOST_UNROLL
        for (int word = 0; word < Words; ++word) weights[piece][word] = weights_[piece][word];
      } else {
        asm volatile("ld.global.ca.v2.u64 {%0, %1}, [%2];"
                     : "=l"(weights[piece][0]), "=l"(weights[piece][1])
                     : "l"(norm_.weight + offset(piece)));
      }
    }
  }

  [[nodiscard]] KINGPOST_INLINE std::uint32_t bytes_of_word(int piece, int word) const {
    return smaller(end_ - smaller(column_ + piece * stride_bytes + 8 * word, end_), 8U);
  }

  KINGPOST_INLINE static float sum_of_squares(const Piece& words) {
    float squares[Words * word_elements];
    KINGPOST_UNROLL
    for (int i = 0; i < Words * word_elements; ++i) {
      const float value = Summer::start(words[i / word_elements]).values[i % word_elements];
      squares[i] = exact_multiply(value, value);
    }
    KINGPOST_UNROLL
    for (int count = Words * word_elements / 2; count > 0; count /= 2) {
      KINGPOST_UNROLL
      for (int i = 0; i < count; ++i) squares[i] = exact_add(squares[2 * i], squares[2 * i + 1]);
    }
    return squares[0];
  }

  KINGPOST_INLINE static std::uint64_t multiply(std::uint64_t a, std::uint64_t b) {
    if constexpr (requires { Format::multiply_pairs(0U, 0U); }) {
      return std::uint64_t{Format::multiply_pairs(a >> 32, b >> 32)} << 32 |
             Format::multiply_pairs(a, b);
    } else {
      const Reducer<Format, FixedOperator<Op::prod>> multiplier(FixedOperator<Op::prod>{});
      auto product = multiplier.start(a);
      multiplier.add(product, b);
      return multiplier.finish(product);
    }
  }

  KINGPOST_INLINE void store_row(std::byte* row, const Pieces& pieces) const {
    KINGPOST_UNROLL
    for (int piece = 0; piece < Held; ++piece) {
      std::byte* const address = row + column_ + std::ptrdiff_t{piece} * stride_bytes;
      if (!has(piece)) continue;
      if constexpr (!Aligned) {
        KINGPOST_UNROLL
        for (int word = 0; word < Words; ++word)
          store_ragged(address + std::ptrdiff_t{8} * word, bytes_of_word(piece, word),
                       pieces[piece][word]);
      } else if constexpr (Words == 1) {
        store_word(address, pieces[piece][0]);
      } else {
        store_vector(address, {pieces[piece][0], pieces[piece][1]});
      }
    }
  }

  template <class Float8>
  KINGPOST_INLINE void store_quantized(std::uint32_t row, const Pieces& pieces) const {
    constexpr int count = Words * word_elements;
    const Reducer<Float8, ScaledSum> quantizer(Reduction{.scale = InlineDivide()(1.0F, scale_)});
    std::byte* const first =
        call_.output + (std::size_t{row} * norm_.row_bytes + column_) / Summer::element_bytes;
    KINGPOST_UNROLL
    for (int piece = 0; piece < Held; ++piece) {
      if (!has(piece)) break;
      typename Reducer<Float8, ScaledSum>::Total values = {};
      KINGPOST_UNROLL
      for (int i = 0; i < count; ++i)
        values.values[i] =
            Summer::start(pieces[piece][i / word_elements]).values[i % word_elements];
      const std::uint64_t bytes = quantizer.finish(values);
      std::byte* const address = first + std::ptrdiff_t{piece} * warp_width * count;
      if constexpr (Aligned) {
        using Bytes =
            std::conditional_t<count == 8, std::uint64_t,
                               std::conditional_t<count == 4, std::uint32_t, std::uint16_t>>;
        store_value(address, static_cast<Bytes>(bytes));
      } else {
        store_ragged(address,
                     smaller(end_ - column_ - piece * stride_bytes, std::uint32_t{piece_bytes}) /
                         Summer::element_bytes,
                     bytes);
      }
    }
  }

  const Call& call_;
  const NormCall& norm_;
  std::uint32_t part_;
  std::uint32_t column_;
  std::uint32_t end_;
  Pieces weights_;
  float scale_ = 1;
};

}  // namespace kingpost::detail
