// The fused operations, compiled for the CPU. Each function is one block's part of a call.
#pragma once

#include "fused/work.hpp"
#include "kingpost/detail/team.hpp"

namespace kingpost::detail {

bool run_block(const Workspace& workspace, const InterleavedWork& work, ThreadTeam block);
bool run_block(const Workspace& workspace, const NormWork& work, ThreadTeam block);

}  // namespace kingpost::detail
