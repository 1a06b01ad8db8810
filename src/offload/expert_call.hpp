// What the steps of a layer of experts share.
//
// Every expert lies in pinned host memory, and some also in the cache, in a slot of GPU memory. A
// call plans where each picked expert will be, and then works in rounds. Each round fetches as many
// missing experts as the staging slots hold, and those that enter the cache, and multiplies them.
// The experts that were in the cache are round 0, which fetches nothing and runs beside round 1.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/input_alarm.hpp"
#include "offload/chunks.hpp"
#include "offload/quantised.hpp"

namespace kingpost::detail::offload {

inline constexpr int expert_limit = 1024;

/// One of an expert's two matrices: the rows of its gate and its up projection in turns, or its
/// down projection. The strips come first, and an offset of 0 stands for none.
struct ExpertMatrix {
  const std::byte* host;
  /// A multiple of 16.
  std::uint32_t bytes;
  std::uint32_t block_bytes;
  std::uint32_t spills_offset;
  std::uint32_t bias_offset;
  std::uint32_t order_offset;
};

struct ExpertRecord {
  ExpertMatrix matrices[2];
  /// In the cache, or -1.
  std::int32_t slot;
  /// The share of recent tokens that picked it.
  float load;
};

/// In the device's memory. A record for each expert follows it.
struct CacheHeader {
  /// A call holds the cache from its first step to its last.
  std::uint64_t is_held;
  std::uint64_t picks;
  std::uint64_t hits;
  std::uint64_t fetched_bytes;
  /// Those of them that had been read ahead.
  std::uint64_t early_bytes;
};

enum class Gating : std::uint8_t { silu, gelu_tanh, clamped_swiglu };

struct ExpertLayer {
  Layout layouts[2];
  int experts;
  CacheHeader* header;
  std::byte* cache;
  int slots;
  /// A slot's room for each matrix.
  std::size_t matrix_bytes[2];
  /// A round fetches at most so much that does not enter the cache, or one expert.
  std::size_t staging_bytes;
  Gating gating;
  float alpha;
  float limit;

  [[nodiscard]] KINGPOST_ANYWHERE ExpertRecord* records() const {
    return reinterpret_cast<ExpertRecord*>(header + 1);
  }
  [[nodiscard]] KINGPOST_ANYWHERE std::size_t slot_bytes() const {
    return matrix_bytes[0] + matrix_bytes[1];
  }
  [[nodiscard]] KINGPOST_ANYWHERE std::uint32_t chunks(int which) const {
    return static_cast<std::uint32_t>((matrix_bytes[which] - 1) / chunk_bytes + 1);
  }
  /// The cache then never changes, and host memory is not read.
  [[nodiscard]] KINGPOST_ANYWHERE bool fits_cache() const { return slots == experts; }
};

struct ExpertBuffers {
  int tokens;
  /// Of each token.
  int picks;
  const std::uint16_t* x;
  /// [tokens][picks], with -1 for none.
  const std::int64_t* ids;
  /// Likewise. They are floats, or of the layer's type.
  const std::byte* weights;
  bool weights_are_floats;
  std::uint16_t* out;
  InputAlarm alarm;
};

/// The experts that are read ahead of one call. It lies in the device's memory, and starts as
/// zeros.
struct Guess {
  /// In the ticket, it puts every later one past the last chunk.
  static constexpr std::uint64_t stopped = 1U << 31;

  /// The next chunk to read ahead.
  std::uint64_t ticket;
  /// The ticket as the plan found it. The chunks before it arrive before the first step starts.
  std::uint32_t claimed;
  std::uint32_t count;
  /// The likeliest first.
  std::int16_t experts[expert_limit];
  /// By expert: its place in that list, from 1, or 0.
  std::int16_t place[expert_limit];
};

/// A buffer for the chunks of a guess: each expert's first matrix and then its second.
struct Ahead {
  /// Null if nothing is read ahead.
  Guess* guess;
  std::byte* chunks;
  std::uint32_t capacity;

  [[nodiscard]] KINGPOST_ANYWHERE std::byte* chunk(std::size_t index) const {
    return chunks + index * chunk_bytes;
  }
};

/// Some of the rows that picked one expert.
struct Tile {
  const std::byte* slot;
  int expert;
  int first_row;
  int rows;
};

struct Fetch {
  std::byte* slot;
  int expert;
};

/// Where a round's lists start, and so where those of the one before it end.
struct Round {
  int first_tile;
  int first_fetch;
};

struct ExpertCall {
  ExpertLayer layer;
  ExpertBuffers buffers;
  Ahead ahead;
  /// What is left of the loads after this call's tokens.
  float decay;
  int tile_rows;
  int staging_slots;
  /// Beside round 0.
  int fetching_rounds;

  // The rest lies in the call's workspace. A row is a pick, in the order of the experts.
  bool* holds_cache;
  Round* rounds;
  Tile* tiles;
  Fetch* fetches;
  std::int32_t* pick_of_row;
  /// [row][inner]
  std::uint16_t* activations;
  /// [pick][hidden]
  std::uint16_t* results;
  std::byte* staging;
};

}  // namespace kingpost::detail::offload
