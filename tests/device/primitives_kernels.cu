#include "device/kernel.cuh"

namespace kingpost::test {
namespace {

template <TeamKind Kind>
const void* with_atom(AtomChoice atom) {
  return std::array{
      script_entry<Repertoire::primitives, Kind>(),
      script_entry<Repertoire::primitives, Kind, experimental::CpAsyncAtom>(),
      script_entry<Repertoire::primitives, Kind, experimental::BulkAtom>()}[static_cast<int>(atom)];
}

}  // namespace

const void* primitives_kernel(Cast cast) {
  using enum TeamKind;
  if (cast.team == warp) return with_atom<warp>(cast.atom);
  if (cast.team == warps) return with_atom<warps>(cast.atom);
  if (cast.team == block) return with_atom<block>(cast.atom);
  return cast.team == thread ? script_entry<Repertoire::primitives, thread>()
                             : script_entry<Repertoire::primitives, warps_beyond_the_block>();
}

const void* types_kernel(Cast cast) {
  using enum TeamKind;
  return cast.team == thread ? script_entry<Repertoire::types, thread>()
                             : script_entry<Repertoire::types, block>();
}

}  // namespace kingpost::test
