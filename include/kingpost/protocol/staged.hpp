// The staged mode: buffers of any size and origin stream through the workspace in chunks.
//
// Each team takes a stripe of every pair's bytes and deals only with the team of the same index on
// the other ranks. In step s it sends chunk s, combines or places chunk s-1 and, in a relay,
// places the finished chunk s-2. Steps write one of two sets of cells in turn, and read the other.
//
// So one flag does all the signalling. "I have finished step s" tells a peer both that the cells
// written in s are full and that those read in s are free, and is all that its step s+1 needs.
// While a team waits for that, the block's other teams keep the memory busy.
#pragma once

#include <cstdint>

#include "kingpost/protocol/staging_plan.hpp"
#include "kingpost/protocol/wait.hpp"

namespace kingpost::detail {

/// Runs the steps of a plan that has been drawn up. `check(peer)` reads a peer's header, and is
/// called after the first chunks have gone out. `Steps` is a StagingPlan, or a fused operation's
/// like of one, whose `list` is whatever its atom takes.
template <class Team, class Atom, class Reducer, class Steps, class Check>
KINGPOST_INLINE bool run_staged(const Mailbox& mailbox, const Team& team, Atom& atom,
                                const Reducer& reducer, const Plan& plan, Steps& staging,
                                bool ready, Check check) {
  const Workspace& workspace = mailbox.workspace();
  staging.start(team, workspace.size, mailbox.half_offset());
  // The barrier puts the list, and the acquires below, before every thread's accesses.
  KINGPOST_NO_UNROLL
  for (std::uint32_t step = 1; team.all(ready); ++step) {
    if (step == 2 && plan.admission == Admission::after_headers) admit_next_kernel();
    atom.run(team, reducer, staging.list);
    if (!staging.has(plan, step)) return true;
    // This one puts every thread's accesses before the releases, and frees the list.
    team.sync();

    on_first_threads(team, workspace.size, [&](int index) {
      const int peer = workspace.peer_after(index);
      if (staging.needs(plan, peer, step)) {
        store_release(mailbox.progress(peer, workspace.rank, team.index()), mailbox.flagged(step));
      }
      return true;
    });
    // Other warps do these while the release drains the stores.
    staging.advance(team, plan, mailbox.half_offset(), step);
    ready = on_last_threads(team, step == 1 ? workspace.size : 0, check) &&
            on_first_threads(team, workspace.size, [&](int peer) {
              return !staging.needs(plan, peer, step) ||
                     await_progress(mailbox, peer, team.index(), step);
            });
  }
  return false;
}

}  // namespace kingpost::detail
