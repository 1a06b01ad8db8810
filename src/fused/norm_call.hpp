// What all-reduce + residual + RMSNorm needs besides a Call, and its arithmetic:
//
//   sum      = round(the ranks' x, added in order)
//   residual = round(sum + residual)
//   factor   = 1 / sqrt(squares / columns + epsilon)        in fp32, each step rounded
//   out      = round(round(residual * factor) * weight)     and for fp8, round(that * (1 / scale))
//
// `squares` adds a row's squares as a binary tree over neighbours, padded with zeros. Any aligned
// power of two of elements is a subtree, so the bits do not depend on how threads divide a row.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/operators.hpp"

namespace kingpost::detail {

inline constexpr std::size_t norm_row_limit_bytes = std::size_t{64} << 10;

/// On a GPU, `warps` warps share a row. A lane holds `held` pieces of it, a warp's width apart.
struct RowShape {
  std::uint32_t warps = 1;
  std::uint32_t held = 1;
  /// The rows that a block has under way at once. 0: a row's warps lie in several blocks.
  std::uint32_t slots = 1;
};

/// Divides offsets up to 4 MiB by a multiple of 128 bytes.
class GrainDivisor {
 public:
  GrainDivisor() = default;
  KINGPOST_INLINE explicit GrainDivisor(std::uint32_t bytes)
      : bytes_(bytes),
        reciprocal_(static_cast<std::uint32_t>(((std::uint64_t{1} << 38) + bytes - 1) / bytes)) {}

  [[nodiscard]] KINGPOST_INLINE std::uint32_t bytes() const { return bytes_; }
  [[nodiscard]] KINGPOST_INLINE std::uint32_t divide(std::uint32_t offset) const {
    return static_cast<std::uint32_t>(std::uint64_t{offset >> 7} * reciprocal_ >> 31);
  }

  static constexpr std::size_t offset_limit = std::size_t{4} << 20;

 private:
  std::uint32_t bytes_ = 0;
  std::uint32_t reciprocal_ = 0;
};

struct NormCall {
  std::byte* residual = nullptr;
  const std::byte* weight = nullptr;
  /// It may be null.
  const float* scale = nullptr;
  std::uint32_t rows = 0;
  std::uint32_t row_bytes = 0;
  float columns = 1;
  float epsilon = 0;
  DataType output_type = DataType::bfloat16;
  RowShape shape = {};
  /// In a relay, what each rank sums: of the whole buffer as packets, and of a chunk when staged.
  GrainDivisor share = {};
  // In the staged mode, a block takes `block_rows` rows, `chunk_rows` in each step.
  std::uint32_t block_rows = 0;
  std::uint32_t chunk_rows = 0;

  /// `divide` is `exact_divide`, or the same inlined.
  template <class Divide>
  [[nodiscard]] KINGPOST_INLINE float factor(float squares, Divide divide) const {
    return divide(1.0F, exact_square_root(exact_add(divide(squares, columns), epsilon)));
  }
};

}  // namespace kingpost::detail
