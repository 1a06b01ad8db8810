// The patterns of steps from which Sequence::run picks, by a collective's layouts.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/multihost/sequence.hpp"
#include "engine/parts.hpp"

namespace kingpost::detail::multihost {

/// With a root, only that rank has `out`.
void all_reduce(Sequence& sequence, ConstArray x, Array out, Op op, std::optional<int> root = {});
void reduce_scatter(Sequence& sequence, ConstArray x, const Parts& parts, Array out, Op op);
void all_gather(Sequence& sequence, ConstArray x, Array out, const Parts& parts);
void broadcast(Sequence& sequence, Array x, int root);
/// The buffers may overlap only in this rank's own part. With `compares_counts`, each rank's counts
/// are its own, and every pair checks them.
void all_to_all(Sequence& sequence, ConstArray x, const Parts& sent, Array out,
                const Parts& received, bool compares_counts = false);
/// Equal parts that lie in runs, through the scratch. `out` may be `x`.
void repack(Sequence& sequence, const Collective& collective, ConstArray x, Array out,
            std::size_t input_run, std::size_t output_run);
/// For counts that only the device knows, or that the receivers learn.
void run_with_device_counts(Sequence& sequence, const Request& request);

/// Calls `begin(round, slot)` for each round, and `end(round, slot)` after the next round's
/// `begin`.
template <class Begin, class End>
void in_pipeline(std::size_t rounds, Begin begin, End end) {
  for (std::size_t round = 0; round <= rounds; ++round) {
    if (round < rounds) begin(round, static_cast<int>(round % slot_count));
    if (round > 0) end(round - 1, static_cast<int>((round - 1) % slot_count));
  }
}

/// Runs `with(to, from)` for every other rank as `to`, and as `from`, a few at a time. One rank's
/// `to` has it as `from` in the same wave.
Task in_waves(OpContext& context,
              const std::function<void(std::vector<Task>&, int to, int from)>& with);
/// The most peers on other hosts that any rank has in a wave.
int peers_in_wave(const OpContext& context);
/// Tells `peer` how many elements it gets, or hears how many come from it.
Task send_count(OpContext& context, int peer, std::int64_t count);
Task receive_count(OpContext& context, int peer, std::int64_t& count);
/// Fails the communicator if that is not `expected`.
Task expect_count(OpContext& context, int peer, std::int64_t expected);

}  // namespace kingpost::detail::multihost
