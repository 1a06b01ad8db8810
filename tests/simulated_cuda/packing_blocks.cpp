#include "simulated_cuda/packing_blocks.hpp"

#include <array>
#include <memory>

#include "backend/cuda/kernels.hpp"
#include "kingpost/atom/plain.hpp"
#include "kingpost/protocol/streaming.hpp"
#include "tuning/reducers.hpp"

namespace kingpost::test::simulated {
namespace {

using namespace detail;

using WarpScratch = std::array<std::byte, PackingAtom::warp_scratch_bytes>;

template <class Reducer>
bool run_with(const Workspace& workspace, const CollectiveWork& work, ThreadTeam block) {
  if constexpr (can_pack<Reducer>()) {
    WarpScratch warp = {};
    PackingAtom atom(warp.data(), packing_in(workspace, work.call.signature.type));
    const auto scratch = std::make_unique<StreamingScratch>();
    return Streaming(workspace, work.call, work.lists, work.embedded_counts.data(), block,
                     Reducer(work.call.reduction), atom, *scratch)
        .run();
  } else {
    std::abort();
  }
}

constexpr auto runners = []<std::size_t... Index>(std::index_sequence<Index...>) {
  return std::array{run_with<ReducerAt<Index>>...};
}(std::make_index_sequence<reducer_count>());

}  // namespace

bool run_packing_block(const Workspace& workspace, const CollectiveWork& work, ThreadTeam block) {
  return runners[work.launch.reducer](workspace, work, block);
}

bool run_packing_block(const Workspace& workspace, const ExchangeWork& work, ThreadTeam block) {
  WarpScratch warp = {};
  MessagePacker<PlainAtom> atom = {{warp.data(), packing_in(workspace, DataType::bits8)},
                                   work.least_packed_bytes};
  return Exchange(workspace, work.links.data(), static_cast<int>(work.links.size()), work.rings,
                  work.messages.data(), block, atom)
      .run();
}

}  // namespace kingpost::test::simulated
