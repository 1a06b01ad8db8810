#include "device/kernel.cuh"

namespace kingpost::test {

const void* collectives_kernel(Cast cast) {
  using enum TeamKind;
  if (cast.team == warp) return script_entry<Repertoire::collectives, warp>();
  if (cast.team == warps)
    return script_entry<Repertoire::collectives, warps, experimental::BulkAtom>();
  return script_entry<Repertoire::collectives, block>();
}

}  // namespace kingpost::test
