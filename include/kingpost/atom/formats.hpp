// Element formats: how stored bits widen to the type that a reduction works in, and round back.
//
// The conversions have no branches, so that CPU compilers turn loops over them into vector code.
// GPUs that have an instruction for one use it in `widen_pair` and `narrow_pair`.
#pragma once

#include <cstdint>

#include "kingpost/detail/bits.hpp"

namespace kingpost::detail {

/// A type that is reduced as it is stored: float, double or an unsigned integer.
template <class T>
struct Native {
  using Stored = T;
  using Wide = T;
  KINGPOST_INLINE static T widen(T stored) { return stored; }
  KINGPOST_INLINE static T narrow(T wide) { return wide; }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  using Wide = float;

  KINGPOST_INLINE static float widen(Stored stored) {
    return reinterpret<float>(std::uint32_t{stored} << 16);
  }

  KINGPOST_INLINE static Stored narrow(float wide) {
    const auto bits = reinterpret<std::uint32_t>(wide);
    const std::uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return static_cast<Stored>((bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : rounded);
  }

#if __CUDA_ARCH__ >= 800
  KINGPOST_INLINE static void widen_pair(std::uint32_t pair, float& low, float& high) {
    low = reinterpret<float>(pair << 16);
    high = reinterpret<float>(pair & 0xffff0000);
  }

  KINGPOST_INLINE static std::uint32_t narrow_pair(float low, float high) {
    std::uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  KINGPOST_INLINE static std::uint32_t add_pairs(std::uint32_t a, std::uint32_t b) {
    constexpr std::uint32_t ones = 0x3f803f80;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(ones), "r"(b));
    return a;
  }

  KINGPOST_INLINE static std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
    constexpr std::uint32_t negative_zeros = 0x80008000;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(negative_zeros));
    return a;
  }
#endif
};

/// A float with fewer exponent bits than fp32. Magnitudes are compared as stored: `Overflow` is
/// what too large a value becomes, and those from `FirstNaN` up are not numbers.
template <class Bits, int MantissaBits, std::uint32_t Overflow, std::uint32_t FirstNaN>
struct SmallFloat {
  using Stored = Bits;
  using Wide = float;

  static constexpr int sign_shift = 8 * sizeof(Bits) - 1;
  static constexpr std::uint32_t magnitude_mask = (1U << sign_shift) - 1;
  static constexpr std::uint32_t bias = (1U << (sign_shift - MantissaBits - 1)) - 1;
  static constexpr int dropped_bits = 23 - MantissaBits;
  static constexpr std::uint32_t rebias = (127 - bias) << 23;
  static constexpr bool has_infinity = FirstNaN != magnitude_mask;
  /// The fp32 whose last place is worth this format's smallest subnormal.
  static constexpr std::uint32_t subnormal_anchor = (127 + 1 - bias + dropped_bits) << 23;

  KINGPOST_INLINE static float widen(Stored stored) {
    const std::uint32_t magnitude = stored & magnitude_mask;
    const float subnormal = exact_add(reinterpret<float>(subnormal_anchor + magnitude),
                                      -reinterpret<float>(subnormal_anchor));
    std::uint32_t bits = (magnitude << dropped_bits) + rebias;
    bits = magnitude < (1U << MantissaBits) ? reinterpret<std::uint32_t>(subnormal) : bits;
    bits = magnitude >= FirstNaN - (has_infinity ? 1 : 0) ? bits | 0x7f800000 : bits;
    return reinterpret<float>(bits | (std::uint32_t{stored} >> sign_shift << 31));
  }

  KINGPOST_INLINE static Stored narrow(float wide) {
    const auto bits = reinterpret<std::uint32_t>(wide);
    const std::uint32_t magnitude = bits & 0x7fffffff;
    const float anchored =
        exact_add(reinterpret<float>(magnitude), reinterpret<float>(subnormal_anchor));
    const std::uint32_t half = (1U << (dropped_bits - 1)) - 1 + ((magnitude >> dropped_bits) & 1);
    std::uint32_t stored = smaller((magnitude - rebias + half) >> dropped_bits, Overflow);
    stored = magnitude < rebias + (1U << 23)
                 ? reinterpret<std::uint32_t>(anchored) - subnormal_anchor
                 : stored;
    stored |= bits >> 31 << sign_shift;
    return static_cast<Stored>(magnitude > 0x7f800000 ? magnitude_mask : stored);
  }
};

struct Float16 : SmallFloat<std::uint16_t, 10, 0x7c00, 0x7c01> {
#if __CUDA_ARCH__ >= 800
  KINGPOST_INLINE static void widen_pair(std::uint32_t pair, float& low, float& high) {
    asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high)
        : "r"(pair));
  }

  KINGPOST_INLINE static std::uint32_t narrow_pair(float low, float high) {
    std::uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  KINGPOST_INLINE static std::uint32_t add_pairs(std::uint32_t a, std::uint32_t b) {
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  KINGPOST_INLINE static std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
#endif
};

struct Float8E4M3 : SmallFloat<std::uint8_t, 3, 0x7e, 0x7f> {
#if __CUDA_ARCH__ >= 890
  KINGPOST_INLINE static void widen_pair(std::uint32_t pair, float& low, float& high) {
    std::uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<std::uint16_t>(pair)));
    Float16::widen_pair(halves, low, high);
  }

  KINGPOST_INLINE static std::uint32_t narrow_pair(float low, float high) {
    std::uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
#endif
};

struct Float8E5M2 : SmallFloat<std::uint8_t, 2, 0x7b, 0x7d> {
#if __CUDA_ARCH__ >= 890
  KINGPOST_INLINE static void widen_pair(std::uint32_t pair, float& low, float& high) {
    Float16::widen_pair(__byte_perm(pair, 0, 0x1404), low, high);
  }

  KINGPOST_INLINE static std::uint32_t narrow_pair(float low, float high) {
    std::uint16_t pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
#endif
};

}  // namespace kingpost::detail
