// The direct mode: ranks read and write each other's windows, and each byte moves once.
//
// A peer's matching header says that its buffers are ready. Each block then moves a stripe of
// every pair's bytes, tells the block of the same index on every peer, and waits to be told.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/work_list.hpp"
#include "kingpost/detail/team.hpp"
#include "kingpost/protocol/flow.hpp"
#include "kingpost/protocol/wait.hpp"

namespace kingpost::detail {

/// The part of a peer's input and of its output that concerns this rank.
struct PeerBuffers {
  const std::byte* input;
  std::byte* output;
};

/// The entries of a list that wait for a peer's addresses, and how far into its part they start.
struct Blanks {
  const std::byte** source;
  std::byte** destination;
  std::size_t offset;

  KINGPOST_INLINE void fill(PeerBuffers buffers) const {
    if (source != nullptr) *source = buffers.input + offset;
    if (destination != nullptr) *destination = buffers.output + offset;
  }
};

/// Lists what this block does with one peer's buffers, which it can do before their addresses have
/// arrived. `pushes`: whether it writes the peers' outputs.
template <class Reducer>
KINGPOST_INLINE Blanks list_direct(WorkList& list, const Workspace& workspace, const Flow& flow,
                                   int block, bool pushes, int peer) {
  const Call& call = flow.call();
  const int rank = workspace.rank;
  const Stripe stripe = {block, call.plan.block_fraction};
  Blanks blanks = {};

  // One pass serves reductions and multicasts: read each source once, write each destination.
  const bool combines = Reducer::reduces || flow.is_relayed();
  if (combines || (pushes && flow.is_multicast())) {
    const Extent piece = stripe.of({0, (combines ? flow.combined() : flow.multicast()).bytes});
    const RankRun self = {static_cast<std::uint8_t>(rank), 1};
    const RankRun sources = combines ? call.senders : self;
    const RankRun destinations = pushes ? call.receivers : self;
    blanks.offset = piece.offset + (flow.is_relayed() ? flow.share(rank).offset : 0);
    if (sources.contains(peer)) blanks.source = &list.sources[sources.index_of(peer)];
    if (destinations.contains(peer)) {
      // Ranks start at different peers, so that they do not all load one link at once.
      const int start = destinations.contains(rank) ? destinations.index_of(rank) : 0;
      blanks.destination = &list.destinations[wrap(
          destinations.index_of(peer) + destinations.count - start, destinations.count)];
    }
    if (peer == rank) {
      list.source_count = sources.count;
      list.destination_count = destinations.count;
      list.reduce_bytes = piece.bytes;
      list.longest_bytes = 0;
    }
  } else {
    const Extent own = pushes ? flow.outgoing(peer) : flow.incoming(peer);
    const Extent piece = stripe.of({0, own.bytes});
    Transfer& transfer = list.transfers[wrap(peer + workspace.size - rank, workspace.size)];
    transfer.bytes = piece.bytes;
    if (pushes) {
      transfer.source = call.input + own.offset + piece.offset;
      blanks = {nullptr, &transfer.destination, piece.offset};
    } else {
      transfer.destination = call.output + own.offset + piece.offset;
      blanks = {&transfer.source, nullptr, piece.offset};
    }
    if (peer == rank) {
      list.first_transfer = 0;
      list.transfer_count = workspace.size;
      list.longest_bytes = stripe.width(flow.longest());
      list.reduce_bytes = 0;
    }
  }
  if (peer != rank) return blanks;
  // This rank's own buffers need not lie in windows.
  blanks.fill(flow.is_relayed() ? PeerBuffers{call.input, call.output}
                                : PeerBuffers{call.input + flow.outgoing(rank).offset,
                                              call.output + flow.incoming(rank).offset});
  return {};
}

/// Follows the block's accesses. The result differs between threads.
template <class Team>
KINGPOST_INLINE bool finish_direct(const Mailbox& mailbox, const Team& block, const Flow& flow,
                                   bool pushes) {
  const Workspace& workspace = mailbox.workspace();
  // With variable counts, a pair that has only packets does not meet.
  const auto meets = [&](int index) {
    return !flow.is_variable() || flow.pair_bytes(workspace.peer_after(index + 1)) != 0;
  };
  // The barrier puts every thread's accesses before the flags. A flag tells a peer that it may
  // reuse its input and, after a push, that its output is complete.
  block.sync();
  on_first_threads(block, workspace.size - 1, [&](int index) {
    if (!meets(index)) return true;
    std::uint64_t* const flag =
        mailbox.progress(workspace.peer_after(index + 1), workspace.rank, block.index());
    if (pushes) {
      store_release(flag, mailbox.flagged(1));
    } else {
      store_after_loads(flag, mailbox.flagged(1));
    }
    return true;
  });
  // A peer that gives up raises the alarm before it poisons its window. So the alarm is read after
  // this block's own reads and, if peers have pushed what they read, after theirs.
  const auto is_quiet = [&](int /*index*/) {
    return load_relaxed(workspace.alarm(workspace.rank, mailbox.epoch())) == 0;
  };
  return on_last_threads(block, 1, is_quiet) &&
         on_first_threads(block, workspace.size - 1, [&](int index) {
           return !meets(index) ||
                  (await_progress(mailbox, workspace.peer_after(index + 1), block.index(), 1) &&
                   (!pushes || is_quiet(index)));
         });
}

}  // namespace kingpost::detail
