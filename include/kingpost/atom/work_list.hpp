// What the protocol asks of an atom: some copies and one reduction, all independent of each other.
//
// An atom offers `run(team, reducer, list)`, `run(team, transfer)` for a single copy and, if
// kernels are to use it through the device API, `run(team, reducer, folding)` for a single
// reduction. Every thread of the team calls them, and afterwards a barrier of the team orders all
// that it read and wrote.
#pragma once

#include <cstddef>

#include "kingpost/detail/platform.hpp"
#include "kingpost/types.hpp"

namespace kingpost::detail {

/// It is skipped if its two ends are the same.
struct Transfer {
  const std::byte* source;
  std::byte* destination;
  std::size_t bytes;
};

/// Buffers that lie equally far into each of a table of addresses.
struct AddressList {
  const std::byte* const* table;
  std::size_t offset;

  KINGPOST_INLINE const std::byte* operator[](int index) const { return table[index] + offset; }
};

/// A reduction alone, with a WorkList's names, and small enough for registers.
struct Folding {
  AddressList sources;
  std::byte* destinations[1];
  int source_count;
  std::size_t reduce_bytes;
  static constexpr int destination_count = 1;
};

/// On a GPU it lies in shared memory. A few threads fill it while the team waits for its peers, so
/// the loops that move the data hold none of the protocol's state.
struct WorkList {
  int first_transfer;
  int transfer_count;
  int source_count;
  int destination_count;
  /// No transfer is longer. It is 0 if there are none.
  std::size_t longest_bytes;
  /// The sources are folded in order, and the result goes to every destination. A destination may
  /// be a source, but may not overlap one in part.
  std::size_t reduce_bytes;
  const std::byte* sources[max_ranks];
  std::byte* destinations[max_ranks];
  Transfer transfers[2 * max_ranks];
};

}  // namespace kingpost::detail
