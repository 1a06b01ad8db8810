// Looks inside a communicator, for the tests, the benchmark and the command line. Not public API.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kingpost/kingpost.hpp"

namespace kingpost::detail {

/// Replaces the settings that steer plans by the environment's plus `text`, a list such as
/// "mode=staged,direction=pull". All ranks must do the same between the same two calls.
///
///   mode=packet|staged|direct   hops=1|2   direction=push|pull   dependent_launch=0|1|early
///   atom=registers|cp_async|bulk (GPU)     atom=baseline|avx2|avx512 (CPU)
///   blocks=N  threads=N  teams=N  chunk_bytes=N  spread_rows=0|1  pack=0|1
///   table=NAME, as in KINGPOST_TABLE       table.COLUMN=VALUE, for every row
///
/// A forced mode applies where it can: packets up to `packet_capacity_bytes`, direct on windows.
/// Other calls are staged. An atom that the machine lacks throws std::invalid_argument.
void force_plan(Communicator& communicator, std::string_view text);

/// The atoms that `force_plan` accepts for this communicator.
std::vector<std::string> available_atoms(const Communicator& communicator);

/// The modes that the last finished collective used on this rank, such as "packet" or
/// "packet+staged". Call `synchronize` first.
std::string last_modes(const Communicator& communicator);

/// The most bytes that one rank can send another as packets in one hop.
std::size_t packet_capacity_bytes(const Communicator& communicator);

/// The sizes at which a collective's plan changes, in bytes of the whole buffer for all_reduce,
/// broadcast and reduce, and of one rank's part for the others.
std::vector<std::size_t> plan_thresholds(const Communicator& communicator, Operation operation);

/// What crosses PCIe if this array, which lies in host memory, is packed.
std::size_t packed_bytes(ConstArray array);

/// Conditions that tests cannot reach otherwise.
struct TestHooks {
  /// The number of the first collective.
  std::uint64_t first_epoch = 1;
  /// Flags repeat after 2^flag_bits collectives: 3 to 31.
  int flag_bits = 31;
  /// (from, to): the memory back end loses that rank's writes to that peer.
  std::vector<std::pair<int, int>> dropped_writes = {};
  /// (from, to): that rank's GPU counts as unable to reach that peer's.
  std::vector<std::pair<int, int>> without_peer_access = {};
};

std::vector<Communicator> local_with_hooks(int size, Device device, const Options& options,
                                           const TestHooks& hooks);

}  // namespace kingpost::detail
