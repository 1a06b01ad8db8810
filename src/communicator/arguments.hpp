// Checks of a call's arguments. Each throws std::invalid_argument with the argument and the fix.
#pragma once

#include <cstddef>
#include <vector>

#include "communicator/backend.hpp"

namespace kingpost::detail {

/// Refuses an unknown type, an impossible count and a null pointer to elements.
void check_array(Operation operation, const char* name, ConstArray array);
void check_rank(Operation operation, const char* name, int rank, int size);
/// The call's limit on blocks.
int check_max_blocks(Operation operation, const CallOptions& options, int communicator_limit);

bool overlap(const void* a, std::size_t a_bytes, const void* b, std::size_t b_bytes);
inline bool overlap(ConstArray a, ConstArray b) {
  return overlap(a.data, a.bytes(), b.data, b.bytes());
}

/// Checks variable counts as far as the host can see them, and puts them into `work`. An all-gather
/// or a reduce-scatter passes its one list as both send and receive counts.
void take_counts(const Collective& collective, ConstArray x, ConstArray out,
                 const AllToAllCounts& counts, const Workspace& workspace, CollectiveWork& work,
                 std::vector<NamedBuffer>& buffers);

}  // namespace kingpost::detail
