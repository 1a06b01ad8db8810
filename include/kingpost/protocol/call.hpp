// What the host hands to one run of the protocol.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/operators.hpp"
#include "kingpost/detail/bits.hpp"
#include "kingpost/protocol/collective.hpp"
#include "kingpost/protocol/ranks.hpp"
#include "kingpost/protocol/shape.hpp"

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
  /// An operation with a shape has no root, and keeps a PackedShape's widths in these two.
  std::uint8_t root = 0;
  std::uint8_t max_blocks = 0;
  bool variable = false;
  std::uint8_t widths_high = 0;
  /// ExposureBits. They travel here, but ranks may differ in them.
  std::uint8_t exposure = 0;
};

/// Whether the operation's ranks compare a shape, in the place of a root and a size.
KINGPOST_INLINE bool has_shape(Operation operation) { return operation > Operation::exchange; }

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
  /// Whether staged chunks are packed, which takes the PackingAtom.
  bool packs = false;
  /// What each block prefetches of the input as it starts.
  std::uint32_t prefetch_bytes = 0;

  /// The room for a chunk.
  [[nodiscard]] KINGPOST_INLINE std::uint32_t cell_bytes() const {
    return chunk_bytes + (packs ? chunk_bytes / 16 : 0);
  }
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
  /// What a header has beside them if counts are equal: `bytes`, or a PackedShape's word.
  std::uint64_t size_word = 0;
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

  /// The shape must determine `bytes`.
  KINGPOST_INLINE void set_shape(PackedShape shape) {
    signature.root = static_cast<std::uint8_t>(shape.widths);
    signature.widths_high = static_cast<std::uint8_t>(shape.widths >> 8);
    size_word = shape.word;
  }

  /// Fills in the header's two words, once all else is set.
  KINGPOST_INLINE void set_fingerprint() {
    signature_word = reinterpret<std::uint64_t>(signature);
    if (!has_shape(signature.operation)) size_word = bytes;
  }
};

}  // namespace kingpost::detail
