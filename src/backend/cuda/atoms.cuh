// The GPU atoms, for kernels that are compiled once with each.
#pragma once

#include "backend/cuda/kernels.hpp"
#include "kingpost/atom/bulk.cuh"
#include "kingpost/atom/cp_async.cuh"
#include "kingpost/atom/registers.cuh"
#include "kingpost/detail/architecture.cuh"
#include "kingpost/detail/team.cuh"

namespace kingpost::detail {

/// Where this is false the kernel is left empty, and the host does not offer the atom.
template <class Atom>
constexpr bool is_compiled = true;
template <>
inline constexpr bool is_compiled<CpAsyncAtom> = compiled_architecture >= 800;
template <>
inline constexpr bool is_compiled<BulkAtom> = compiled_architecture >= 900;

KINGPOST_INLINE std::byte* warp_scratch(std::uint32_t bytes) {
  extern __shared__ __align__(128) std::byte atom_scratch[];
  const std::uint32_t offset = threadIdx.x / warp_width * bytes;
  return atom_scratch + offset;
}

template <class Atom, class... Arguments>
KINGPOST_INLINE Atom make_atom(Arguments... arguments) {
  return Atom(warp_scratch(Atom::warp_scratch_bytes), arguments...);
}

/// For each of the exchange's own blocks.
template <int Messages>
KINGPOST_INLINE void run_packing_exchange(const ExchangeArguments<Messages>& arguments) {
  const ExchangeHead& head = arguments.head;
  MessagePacker<RegisterAtom> atom = {
      make_atom<PackingAtom>(packing_in(head.workspace, DataType::bits8)), head.least_packed_bytes};
  const WarpsTeam part = BlockTeam::split(head.team_threads);
  const WarpsTeam team(part.thread(), part.threads(), part.index(),
                       part.count() / BlockTeam::count() * head.blocks, part.part() + 1);
  Exchange(head.workspace, head.links, head.link_count, head.rings, arguments.messages, team, atom)
      .run();
}

template <class Function>
const void* entry(Function* kernel) {
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace kingpost::detail
