// Reduction operators. One offers `combine(total, next)` and `finish(total)` on a format's wide
// type, and is built from a Reduction.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kingpost/detail/bits.hpp"
#include "kingpost/types.hpp"

namespace kingpost::detail {

/// Stands for any operator of a user's.
inline constexpr auto custom_op = static_cast<Op>(0xff);

/// The run-time half of a reduction. The format is the compile-time half.
struct Reduction {
  Op op = Op::sum;
  bool is_signed = false;
  std::uint16_t ranks = 1;
  /// What ScaledSum multiplies by.
  float scale = 1;
};

/// A sum, or an average over a power of two of ranks, whose reciprocal is exact.
struct ScaledSum {
  static constexpr bool is_common = true;
  Reduction reduction;

  KINGPOST_INLINE static float combine(float total, float next) { return exact_add(total, next); }
  [[nodiscard]] KINGPOST_INLINE float finish(float total) const {
    return exact_multiply(total, reduction.scale);
  }
};

/// The minimum or maximum, taken on bits: a NaN wins, and -0 lies below +0.
template <class Real>
KINGPOST_INLINE Real extreme_real(Real a, Real b, bool want_larger) {
  using Bits = std::conditional_t<sizeof(Real) == 4, std::int32_t, std::int64_t>;
  constexpr int sign_shift = 8 * sizeof(Real) - 1;
  constexpr Bits magnitude = ~(Bits{1} << sign_shift);
  constexpr auto infinity = static_cast<Bits>(sizeof(Real) == 4 ? 0x7f800000 : 0x7ff0000000000000);
  const auto x = reinterpret<Bits>(a);
  const auto y = reinterpret<Bits>(b);
  // Flipping the magnitude of a negative number makes the signed integers sort as the reals do.
  const bool x_is_less =
      (x ^ ((x >> sign_shift) & magnitude)) < (y ^ ((y >> sign_shift) & magnitude));
  Bits result = x_is_less == want_larger ? y : x;
  result = (x & magnitude) > infinity ? x : result;
  result = (y & magnitude) > infinity ? y : result;
  return reinterpret<Real>(result);
}

template <class Unsigned>
KINGPOST_COLD Unsigned truncated_quotient(Unsigned total, int divisor, bool is_signed) {
  using Signed = std::make_signed_t<Unsigned>;
  return is_signed ? static_cast<Unsigned>(static_cast<Signed>(total) / divisor)
                   : static_cast<Unsigned>(total / static_cast<Unsigned>(divisor));
}

/// Every operator, chosen at run time. Signed integers are stored as unsigned ones, which wrap.
struct AnyOperator {
  static constexpr bool is_common = false;
  Reduction reduction;

  template <class T>
  [[nodiscard]] KINGPOST_INLINE T combine(T total, T next) const {
    const Op op = reduction.op;
    if constexpr (std::is_floating_point_v<T>) {
      if (op == Op::min || op == Op::max) return extreme_real(total, next, op == Op::max);
      return op == Op::prod ? exact_multiply(total, next) : exact_add(total, next);
    } else {
      if (op == Op::min || op == Op::max) {
        const auto flip = static_cast<T>(reduction.is_signed ? T{1} << (8 * sizeof(T) - 1) : 0);
        return ((total ^ flip) < (next ^ flip)) == (op == Op::max) ? next : total;
      }
      return static_cast<T>(op == Op::prod ? total * next : total + next);
    }
  }

  template <class T>
  [[nodiscard]] KINGPOST_INLINE T finish(T total) const {
    if (reduction.op != Op::avg) return total;
    if constexpr (std::is_floating_point_v<T>) {
      return exact_divide(total, static_cast<T>(reduction.ranks));
    } else {
      return truncated_quotient(total, reduction.ranks, reduction.is_signed);
    }
  }
};

/// One operator, chosen at compile time. An average multiplies where that is exact, which a scale
/// other than 1 says.
template <Op Which>
struct FixedOperator {
  static constexpr bool is_common = true;
  Reduction reduction = {Which};

  template <class T>
  [[nodiscard]] KINGPOST_INLINE T combine(T total, T next) const {
    return any().combine(total, next);
  }

  template <class T>
  [[nodiscard]] KINGPOST_INLINE T finish(T total) const {
    if constexpr (Which == Op::avg && std::is_floating_point_v<T>) {
      if (reduction.scale != 1) return exact_multiply(total, static_cast<T>(reduction.scale));
    }
    return any().finish(total);
  }

 private:
  [[nodiscard]] KINGPOST_INLINE AnyOperator any() const {
    return {{Which, reduction.is_signed, reduction.ranks}};
  }
};

/// For `op` over `ranks` contributions.
KINGPOST_INLINE Reduction make_reduction(Op op, bool is_signed, int ranks) {
  const bool scales = op == Op::avg && (ranks & (ranks - 1)) == 0;
  return {op, is_signed, static_cast<std::uint16_t>(ranks),
          scales ? exact_divide(1.0F, static_cast<float>(ranks)) : 1};
}

}  // namespace kingpost::detail
