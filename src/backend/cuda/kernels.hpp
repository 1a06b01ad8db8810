// The kernels, as the host sees them: entry points and their one argument.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kingpost/atom/packing.hpp"
#include "kingpost/protocol/counts.hpp"
#include "kingpost/protocol/exchange.hpp"
#include "kingpost/protocol/short_route.hpp"

namespace kingpost::detail {

inline constexpr int least_exchange_team_threads = 128;

struct PacketArguments {
  Workspace workspace;
  ShortRoute route;
  Call call;
};

// Arguments are copied with every launch, so the large ones come in two sizes. The arrays come
// last: the host fills the larger, and a kernel takes as much of it as it declares.

template <int Capacity>
struct StreamingArguments {
  Workspace workspace;
  Call call;
  VariableCounts lists;
  std::int64_t embedded_counts[Capacity];
};
inline constexpr int few_counts = max_ranks;
inline constexpr int all_counts = 4 * max_ranks;

struct ExchangeHead {
  Workspace workspace;
  int link_count = 0;
  int rings = 0;
  int team_threads = 0;
  /// The grid's first so many. Any others are a Companion's.
  int blocks = 0;
  std::size_t least_packed_bytes = 0;
  Link links[2 * max_ranks];
};

template <int Capacity>
struct ExchangeArguments {
  ExchangeHead head;
  Message messages[Capacity];
};
inline constexpr int few_messages = 32;
inline constexpr int all_messages = 1024;

/// Indexed by atom: registers, cp.async, bulk copy.
inline constexpr std::size_t gpu_atom_count = 3;
using KernelsByAtom = std::array<const void*, gpu_atom_count>;

/// All ranks' regions hold packed data.
KINGPOST_INLINE Packing packing_in(const Workspace& workspace, DataType type) {
  return {workspace.base, std::size_t{workspace.stride_bytes} * workspace.size,
          blocks_in_tile(type)};
}

template <class Reducer>
constexpr bool can_pack() {
  if constexpr (Reducer::reduces) {
    using Format = typename Reducer::Format;
    return std::is_same_v<Format, BFloat16> || std::is_same_v<Format, Native<float>>;
  } else {
    return true;
  }
}

struct ReducerKernels {
  /// By PacketShape, and then for up to 2, 4 and 8 ranks.
  using PacketKernels = std::array<std::array<const void*, 3>, 4>;
  PacketKernels packets;
  PacketKernels unaligned_packets;
  KernelsByAtom streaming;
  KernelsByAtom streaming_all_counts;
  /// For few counts and for all. They are null for types that are not packed.
  std::array<const void*, 2> packing;
};

/// Of an index into Reducers. Each is compiled in a file of its own.
template <std::size_t Index>
ReducerKernels reducer_kernels();

struct CommonKernels {
  KernelsByAtom exchange;
  KernelsByAtom exchange_all_messages;
  /// For few messages and for all.
  std::array<const void*, 2> packing_exchange;
  std::array<std::uint32_t, gpu_atom_count> warp_scratch_bytes;
  /// (Workspace, uint32 offset, uint64 word), with a thread for each rank.
  const void* store_to_all;
};

CommonKernels common_kernels();

}  // namespace kingpost::detail
