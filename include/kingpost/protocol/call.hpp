// What the host hands to one run of the protocol.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/operators.hpp"
#include "kingpost/protocol/collective.hpp"
#include "kingpost/protocol/ranks.hpp"

namespace kingpost::detail {

enum class Direction : std::uint8_t { push, pull };

/// When the stream's next kernel may become resident, which hides its launch. Once all headers are
/// in, every rank's blocks are running, so that kernel cannot take the room that they need.
/// Only packet kernels take `at_start`, which gives up that guarantee.
enum class Admission : std::uint8_t { at_end, after_headers, at_start };

/// Bits, since a call with variable counts can use two.
enum ModeBit : std::uint8_t { packet_mode = 1, staged_mode = 2, direct_mode = 4 };

/// Which of a rank's buffers peers may address. A buffer that is not needed counts as exposed.
enum ExposureBit : std::uint8_t {
  exposes_input = 1,
  exposes_output = 2,
  /// The call leaves the input as it is, so every receiver of a reduction may read all of it.
  keeps_input = 4,
  /// All of this rank's pairs travel as packets. It leaves the direct mode open to the others, and
  /// sends no addresses.
  stands_aside = 8
};

/// What all ranks of a call must agree on, counts aside.
struct alignas(8) Signature {
  Operation operation = Operation::barrier;
  DataType type = DataType::bits8;
  Op op = Op::sum;
  std::uint8_t root = 0;
  std::uint8_t max_blocks = 0;
  bool variable = false;
  std::uint8_t shape_high = 0;
  /// ExposureBits. They travel here, but ranks may differ in them.
  std::uint8_t exposure = 0;

  /// Fused and custom operations have no root. In its place they carry a digest of what else
  /// their ranks must agree on.
  KINGPOST_INLINE void set_shape(std::uint16_t digest) {
    root = static_cast<std::uint8_t>(digest);
    shape_high = static_cast<std::uint8_t>(digest >> 8);
  }
  [[nodiscard]] KINGPOST_INLINE int shape() const { return shape_high << 8 | root; }
};

KINGPOST_INLINE std::uint16_t shape_digest(std::uint64_t first, std::uint64_t second) {
  constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
  return static_cast<std::uint16_t>((first * golden_ratio + second) * golden_ratio >> 48);
}

/// How a call runs. It depends only on what the ranks agree on, so they all hold the same.
struct Plan {
  /// A pair's bytes travel as packets up to this size, and are staged above it.
  std::uint32_t packet_limit_bytes = 0;
  /// The same when every rank exposes its buffers, and the alternative is the direct mode.
  std::uint32_t direct_packet_limit_bytes = 0;
  /// What a team stages for a peer in one step.
  std::uint32_t chunk_bytes = 0;
  /// 2^20 over the number of blocks, and over the number of staging teams, rounded up.
  std::uint32_t block_fraction = 0;
  std::uint32_t team_fraction = 0;
  /// A block has 2^team_shift teams in the staged mode.
  std::uint8_t team_shift = 0;
  /// Whether a whole-to-whole collective takes two hops when it is not direct.
  bool relayed = false;
  Direction staged_direction = Direction::pull;
  Direction direct_direction = Direction::pull;
  Admission admission = Admission::at_end;
  /// What each block prefetches of the input as it starts.
  std::uint32_t prefetch_bytes = 0;
};

/// A buffer that lies in a window: `views[p] + offset` is its address in rank p's address space.
struct WindowPlace {
  const std::uint64_t* views = nullptr;
  std::size_t offset = 0;
};

struct Call {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::size_t input_capacity_bytes = 0;
  /// With equal counts, the size of a whole buffer or of one part.
  std::size_t bytes = 0;
  /// What lies between one part and the next, and is left alone.
  std::size_t gap_bytes = 0;
  /// A relayed collective cuts the buffer into shares of this size, one for each owner.
  std::size_t share_bytes = 0;
  Signature signature;
  /// The same bytes, which a kernel would otherwise put together one by one.
  std::uint64_t signature_word = 0;
  Reduction reduction;
  Layout input_layout = Layout::whole;
  Layout output_layout = Layout::whole;
  RankRun senders;
  RankRun receivers;
  RankRun owners;
  Plan plan;
  std::size_t output_capacity_bytes = 0;
  /// What a failed call poisons besides the output.
  std::byte* second_output = nullptr;
  std::size_t second_output_bytes = 0;
  WindowPlace input_place;
  WindowPlace output_place;
};

}  // namespace kingpost::detail
