// A tuning table: data that says which mode serves which size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/settings.hpp"
#include "tuning/machine.hpp"

namespace kingpost::detail {

/// A call of few steps is bound by latency. It takes one team a block, whose fence competes with no
/// other, the longest chunks that fit, and the register atom, which starts soonest.
struct StagedTuning {
  Direction direction;
  /// The rest applies above this size.
  std::size_t long_bytes;
  int teams;
  /// What a block stages in a step, over all peers. Less keeps the cells in the cache.
  std::size_t step_bytes;
  AtomKind atom;
};

/// A short call pulls where it can, which needs no fence, through registers.
struct DirectTuning {
  /// The rest applies above this size.
  std::size_t long_bytes;
  Direction direction;
  AtomKind atom;
};

/// One row. Sizes are those of a whole buffer, or of one part. An atom that the machine lacks gives
/// way to the machine's first.
struct Tuning {
  /// The row serves the collectives with this one's layouts.
  Operation operation;
  int least_ranks;
  int most_ranks;
  /// A whole-to-whole collective takes one hop up to this size, and is relayed above it.
  std::size_t one_hop_bytes;
  /// Packets serve up to this size on ordinary buffers, and up to the next on windows.
  std::size_t packet_bytes;
  std::size_t window_packet_bytes;
  StagedTuning staged;
  DirectTuning direct;
};

/// Calls `visit(name, field)` for each column of a table's file, after the collective and the
/// ranks.
template <class Row, class Visit>
void for_each_column(Row& row, Visit visit) {
  visit("one_hop", row.one_hop_bytes);
  visit("packets", row.packet_bytes);
  visit("window_packets", row.window_packet_bytes);
  visit("staged", row.staged.direction);
  visit("staged_long", row.staged.long_bytes);
  visit("teams", row.staged.teams);
  visit("step", row.staged.step_bytes);
  visit("staged_atom", row.staged.atom);
  visit("direct_long", row.direct.long_bytes);
  visit("direct", row.direct.direction);
  visit("direct_atom", row.direct.atom);
}

/// A value of a table's head, and where it stands.
struct TableEntry {
  std::string value;
  int line = 0;
};

/// Each of the four unrooted collectives has exactly one row for each number of ranks.
struct Table {
  /// A built-in table's name, or a file's path.
  std::string name;
  std::string source;
  TableEntry topology;
  TableEntry hardware;
  TableEntry origin;
  int max_blocks = 0;
  /// For every 16 ranks.
  std::size_t workspace_bytes = 0;
  /// From this size on, staged calls and messages are packed. Without it, none is.
  std::optional<std::size_t> pack_from_bytes;
  std::vector<Tuning> rows;

  [[nodiscard]] bool is_for_gpus() const { return topology.value != "cpu"; }
};

/// The row of the machine's table.
const Tuning& find_tuning(const Machine& machine, const Collective& collective, int ranks);

/// The atoms that a table's rows name.
std::vector<AtomKind> tuned_atoms(const Table& table);

std::size_t default_workspace_bytes(const Table& table, int ranks);

/// Equal for tables that give the same plans, however they are spelled.
std::uint64_t digest_of(const Table& table);

}  // namespace kingpost::detail
