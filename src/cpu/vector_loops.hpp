// The reduce loops of fp32, bf16 and fp16, which are written for speed. Each instruction set has a
// file of its own, compiled with that set's flags.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/operators.hpp"

namespace kingpost::detail {

enum class FloatFormat : std::uint8_t { float32, bfloat16, float16 };

/// A loop takes a multiple of this.
inline constexpr std::size_t float_block_bytes = 128;

struct FloatFolding {
  FloatFormat format;
  Reduction reduction;
  const std::byte* const* sources;
  std::size_t source_count;
  std::byte* const* destinations;
  std::size_t destination_count;
  std::size_t bytes;
};

void fold_floats_avx2(const FloatFolding& folding);
void fold_floats_avx512(const FloatFolding& folding);
void fold_floats_neon(const FloatFolding& folding);

}  // namespace kingpost::detail
