#include "tuning/table.hpp"

#include <algorithm>
#include "base/rounding.hpp"

namespace kingpost::detail {
namespace {

constexpr Operation unrooted(const Collective& collective) {
  using enum Operation;
  if (collective.input == Layout::whole) {
    return collective.output == Layout::whole ? all_reduce : all_gather;
  }
  return collective.action == Action::reduce ? reduce_scatter : all_to_all;
}

const Tuning& find_row(const Table& table, Operation operation, int ranks) {
  return *std::ranges::find_if(table.rows, [&](const Tuning& row) {
    return row.operation == operation && row.least_ranks <= ranks && ranks <= row.most_ranks;
  });
}

}  // namespace

const Tuning& find_tuning(const Machine& machine, const Collective& collective, int ranks) {
  return find_row(*machine.table, unrooted(collective), ranks);
}

std::vector<AtomKind> tuned_atoms(const Table& table) {
  std::vector<AtomKind> atoms;
  for (const Tuning& row : table.rows)
    atoms.insert(atoms.end(), {row.staged.atom, row.direct.atom});
  return atoms;
}

std::size_t default_workspace_bytes(const Table& table, int ranks) {
  return table.workspace_bytes * divide_up(ranks, 16);
}

std::uint64_t digest_of(const Table& table) {
  std::uint64_t digest = 0;
  const auto add = [&](const char* /*column*/, auto value) {
    digest = (digest + static_cast<std::uint64_t>(value) + 1) * 0x9e3779b97f4a7c15;
    digest ^= digest >> 32;
  };
  add("max_blocks", table.max_blocks);
  add("workspace", table.workspace_bytes);
  if (table.pack_from_bytes) add("pack_from", *table.pack_from_bytes);
  using enum Operation;
  for (const Operation operation : {all_reduce, all_gather, reduce_scatter, all_to_all}) {
    for (int ranks = 1; ranks <= max_ranks; ++ranks) {
      for_each_column(find_row(table, operation, ranks), add);
    }
  }
  return digest;
}

}  // namespace kingpost::detail
