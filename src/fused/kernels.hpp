// The fused operations' kernels, as the host sees them: entry points and their one argument.
#pragma once

#include <array>
#include <cstddef>

#include "fused/interleave.hpp"
#include "fused/norm_call.hpp"
#include "kingpost/protocol/counts.hpp"
#include "kingpost/protocol/short_route.hpp"

namespace kingpost::detail {

struct InterleavedArguments {
  Workspace workspace;
  Call call;
  Interleave interleave;
  VariableCounts lists;
};

struct InterleavedKernels {
  const void* packets;
  const void* streaming;
};
InterleavedKernels interleaved_kernels();

struct NormArguments {
  Workspace workspace;
  NormCall norm;
  Call call;
  ShortRoute route;
};

/// What one of the norm's kernels can do.
struct NormVariant {
  bool packets;
  /// The general staged kernel does both.
  bool relayed;
  /// The most ranks. 2 means exactly two.
  int ranks;
  /// The most pieces that a lane holds.
  int held;
  /// Whether fp32 has it too. That is rare in models, and kernels cost build time.
  bool for_fp32 = false;

  /// A general kernel takes any alignment too.
  [[nodiscard]] constexpr bool is_general() const { return ranks == max_ranks && held == 8; }
};

/// The first that can run a call does.
// clang-format off
inline constexpr std::array norm_variants = std::to_array<NormVariant>({
    {true,  false, 2,         2},
    {true,  false, 2,         4},
    {true,  false, 2,         8, true},
    {true,  false, 4,         1},
    {true,  false, 4,         2},
    {true,  false, 8,         1},
    {true,  false, 8,         2, true},
    {true,  false, max_ranks, 8, true},
    {true,  true,  4,         4},
    {true,  true,  4,         8},
    {true,  true,  8,         4},
    {true,  true,  8,         8, true},
    {true,  true,  max_ranks, 8, true},
    {false, false, 2,         4, true},
    {false, true,  max_ranks, 4, true},
    {false, false, max_ranks, 8, true},
});
// clang-format on

/// Null where a variant is not compiled.
using NormKernels = std::array<const void*, norm_variants.size()>;

/// Of bfloat16, float16 or float32. Each is compiled in a file of its own.
template <DataType Type>
NormKernels norm_kernels();

}  // namespace kingpost::detail
