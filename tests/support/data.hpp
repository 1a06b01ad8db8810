// Inputs that any rank can compute for any other, and their reductions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "support/reference.hpp"

namespace kingpost::test {

using Bytes = std::vector<std::byte>;

/// Generated data repeats after this many elements, which keeps large references cheap. It is
/// prime, so data that lands a few chunks or 2^32 bytes off does not line up.
inline constexpr std::size_t data_period = 1021;

/// Each rank's endless sequence of elements. Most floats are of like size, so that order and
/// rounding matter. The rest are zeros, subnormals, extremes, infinities, NaNs and random bits.
struct Data {
  DataType type = DataType::float32;
  std::uint64_t seed = 0;

  [[nodiscard]] Bytes of_rank(int rank, std::size_t first, std::size_t count) const;
  [[nodiscard]] Bytes reduced(Op op, int ranks, std::size_t first, std::size_t count,
                              std::span<const int> hosts = {}) const;
};

/// `count` elements, of which element i is `element(i)`.
Bytes tabulate(DataType type, std::size_t count, const std::function<Bits(std::size_t)>& element);
Bytes repeat(DataType type, std::size_t count, Bits element);

}  // namespace kingpost::test
