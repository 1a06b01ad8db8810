// One block of each kernel that packs, for a thread. The atom is the GPU's own.
#pragma once

#include "backend/backend.hpp"
#include "kingpost/detail/team.hpp"

namespace kingpost::test::simulated {

bool run_packing_block(const detail::Workspace& workspace, const detail::CollectiveWork& work,
                       detail::ThreadTeam block);
bool run_packing_block(const detail::Workspace& workspace, const detail::ExchangeWork& work,
                       detail::ThreadTeam block);

}  // namespace kingpost::test::simulated
