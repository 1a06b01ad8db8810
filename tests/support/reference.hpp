// Scalar arithmetic that defines the right result. It shares no code with the library.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "kingpost/types.hpp"

namespace kingpost::test {

inline constexpr std::array reducible_types{
    DataType::bfloat16,    DataType::float16,     DataType::float32, DataType::float64,
    DataType::float8_e4m3, DataType::float8_e5m2, DataType::int8,    DataType::uint8,
    DataType::int32,       DataType::uint32,      DataType::int64,   DataType::uint64};
inline constexpr std::array opaque_types{DataType::bits8, DataType::bits16, DataType::bits32,
                                         DataType::bits64, DataType::bits128};
inline constexpr std::array all_ops{Op::sum, Op::avg, Op::prod, Op::min, Op::max};

/// One element, in the low bits.
using Bits = std::uint64_t;

struct FloatFormat {
  int exponent_bits = 0;
  int mantissa_bits = 0;
  Bits largest_finite = 0;
  bool has_infinity = true;
  bool saturates = false;

  [[nodiscard]] int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] Bits sign() const { return Bits{1} << (exponent_bits + mantissa_bits); }
};

/// Null for a type that is not floating-point.
const FloatFormat* format_of(DataType type);

bool is_nan(DataType type, Bits bits);
/// For floating-point types. `encode` rounds to nearest even.
double decode(DataType type, Bits bits);
Bits encode(DataType type, double value);

/// Reduces one element of each rank, given in rank order. With each rank's host, it reduces those
/// of one host first, and then the hosts in order.
Bits reduce_element(DataType type, Op op, std::span<const Bits> ranks,
                    std::span<const int> hosts = {});

}  // namespace kingpost::test
