#include "support/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

namespace kingpost::test {
namespace {

/// Whether `a` lies below `b`, with -0 below +0.
bool below(double a, double b) { return a < b || (a == b && std::signbit(a) && !std::signbit(b)); }

template <class Accumulator>
Accumulator combine(Op op, Accumulator total, Accumulator value) {
  if (op == Op::sum || op == Op::avg) return total + value;
  if (op == Op::prod) return total * value;
  return std::isnan(value) || (op == Op::min ? below(value, total) : below(total, value)) ? value
                                                                                          : total;
}

template <class Accumulator>
Bits reduce_floats(DataType type, Op op, std::span<const Bits> ranks, std::span<const int> hosts) {
  std::array<Accumulator, max_ranks> partials = {};
  std::size_t seen = 0;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto value = static_cast<Accumulator>(decode(type, ranks[rank]));
    const std::size_t host = hosts.empty() ? 0 : hosts[rank];
    partials.at(host) = host == seen ? value : combine(op, partials[host], value);
    seen = std::max(seen, host + 1);
  }
  Accumulator total = partials[0];
  for (std::size_t host = 1; host < seen; ++host) total = combine(op, total, partials[host]);
  if (op == Op::avg) total /= static_cast<Accumulator>(ranks.size());
  return encode(type, total);
}

template <class Integer>
Bits reduce_integers(Op op, std::span<const Bits> ranks) {
  auto total = static_cast<Integer>(ranks.front());
  for (const Bits bits : ranks.subspan(1)) {
    if (op == Op::sum || op == Op::avg) {
      total = static_cast<Integer>(static_cast<Bits>(total) + bits);
    } else if (op == Op::prod) {
      total = static_cast<Integer>(static_cast<Bits>(total) * bits);
    } else {
      const auto value = static_cast<Integer>(bits);
      total = op == Op::min ? std::min(total, value) : std::max(total, value);
    }
  }
  if (op == Op::avg) total = static_cast<Integer>(total / static_cast<Integer>(ranks.size()));
  return static_cast<std::make_unsigned_t<Integer>>(total);
}

}  // namespace

const FloatFormat* format_of(DataType type) {
  static constexpr FloatFormat bfloat16{8, 7, 0x7F7F};
  static constexpr FloatFormat float16{5, 10, 0x7BFF};
  static constexpr FloatFormat float32{8, 23, 0x7F7FFFFF};
  static constexpr FloatFormat float64{11, 52, 0x7FEFFFFFFFFFFFFF};
  static constexpr FloatFormat e4m3{4, 3, 0x7E, false, true};
  static constexpr FloatFormat e5m2{5, 2, 0x7B, true, true};
  switch (type) {
    case DataType::bfloat16:
      return &bfloat16;
    case DataType::float16:
      return &float16;
    case DataType::float32:
      return &float32;
    case DataType::float64:
      return &float64;
    case DataType::float8_e4m3:
      return &e4m3;
    case DataType::float8_e5m2:
      return &e5m2;
    default:
      return nullptr;
  }
}

bool is_nan(DataType type, Bits bits) {
  const FloatFormat* format = format_of(type);
  if (format == nullptr) return false;
  return (bits & (format->sign() - 1)) > format->largest_finite + (format->has_infinity ? 1 : 0);
}

double decode(DataType type, Bits bits) {
  if (is_nan(type, bits)) return std::numeric_limits<double>::quiet_NaN();
  const FloatFormat& format = *format_of(type);
  const Bits magnitude = bits & (format.sign() - 1);
  double value = std::numeric_limits<double>::infinity();
  if (magnitude <= format.largest_finite) {
    const Bits leading_one = Bits{1} << format.mantissa_bits;
    const int exponent = static_cast<int>(magnitude / leading_one);
    const Bits significand = magnitude % leading_one + (exponent == 0 ? 0 : leading_one);
    value = std::ldexp(static_cast<double>(significand),
                       std::max(exponent, 1) - format.bias() - format.mantissa_bits);
  }
  return (bits & format.sign()) != 0 ? -value : value;
}

Bits encode(DataType type, double value) {
  const FloatFormat& format = *format_of(type);
  if (std::isnan(value)) return format.sign() - 1;
  const Bits overflow = format.largest_finite + (format.saturates ? 0 : 1);
  Bits magnitude = std::isinf(value) ? overflow : 0;
  if (std::isfinite(value) && value != 0) {
    const int exponent = std::max(std::ilogb(value), 1 - format.bias());
    const auto significand = static_cast<Bits>(
        std::nearbyint(std::ldexp(std::abs(value), format.mantissa_bits - exponent)));
    // The significand's leading one, if it has one, carries into the exponent field.
    const auto field = static_cast<Bits>(exponent + format.bias() - 1);
    magnitude = std::min((field << format.mantissa_bits) + significand, overflow);
  }
  return magnitude | (std::signbit(value) ? format.sign() : 0);
}

Bits reduce_element(DataType type, Op op, std::span<const Bits> ranks, std::span<const int> hosts) {
  switch (type) {
    case DataType::int8:
      return reduce_integers<std::int8_t>(op, ranks);
    case DataType::uint8:
      return reduce_integers<std::uint8_t>(op, ranks);
    case DataType::int32:
      return reduce_integers<std::int32_t>(op, ranks);
    case DataType::uint32:
      return reduce_integers<std::uint32_t>(op, ranks);
    case DataType::int64:
      return reduce_integers<std::int64_t>(op, ranks);
    case DataType::uint64:
      return reduce_integers<std::uint64_t>(op, ranks);
    case DataType::float64:
      return reduce_floats<double>(type, op, ranks, hosts);
    default:
      return reduce_floats<float>(type, op, ranks, hosts);
  }
}

}  // namespace kingpost::test
