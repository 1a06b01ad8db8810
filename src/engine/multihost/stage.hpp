// A stage is a run of short steps, which one block takes in one kernel. Most of a short call's
// time would otherwise go to launches.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/multihost/proxy_slots.hpp"

namespace kingpost::detail::multihost {

struct Step {
  enum class Kind : std::uint8_t {
    begin,
    move,
    /// Moves whose other end is an offset in the slot's mirror.
    to_mirror,
    from_mirror,
    post,
    serve,
  };

  Kind kind = Kind::begin;
  /// Whether it may run beside the step before it.
  bool is_parallel = false;
  /// Added to the call's own.
  int slot = 0;
  std::uint64_t announcement = 0;
  std::uint64_t op = 0;
  Move move = {};
};

struct Output {
  std::byte* data;
  std::size_t bytes;
};

enum class Ending : std::uint8_t { none, success, failure };

/// Arguments are copied with every launch, so a stage has room for a few outputs only. Further ones
/// are sealed by stages that have room for no step.
template <int Steps, int Outputs>
struct BasicStage {
  static constexpr int step_limit = Steps;
  static constexpr int output_limit = Outputs;

  int lane = 0;
  /// With one, the stage sets all bits of its outputs if the call has failed.
  Ending ending = Ending::none;
  /// Whether it also frees the call's lane and slot.
  bool is_last = false;
  /// Whether it waits for nobody, so that the next kernel can take no room that a peer needs.
  bool admits_at_start = true;
  int step_count = 0;
  int output_count = 0;
  Output outputs[Outputs] = {};
  Step steps[Steps] = {};
};
using Stage = BasicStage<14, 4>;
using SealingStage = BasicStage<1, 200>;

/// What a block keeps in shared memory.
struct StageScratch {
  ServerNews news;
  int slot;
};

template <class Team>
KINGPOST_INLINE void set_all_bits(const Team& team, const Output& output) {
  const std::size_t head = smaller(output.bytes, -address_of(output.data) % sizeof(Quad));
  const std::size_t end = output.bytes - (output.bytes - head) % sizeof(Quad);
  for (std::size_t offset = head + team.thread() * sizeof(Quad); offset < end;
       offset += team.threads() * sizeof(Quad)) {
    store_value(output.data + offset, Quad{{~0U, ~0U, ~0U, ~0U}});
  }
  on_threads(team, static_cast<int>(head), [&](int i) { output.data[i] = std::byte{0xff}; });
  on_threads(team, static_cast<int>(output.bytes - end),
             [&](int i) { output.data[end + i] = std::byte{0xff}; });
}

template <class Team>
KINGPOST_INLINE void run_move(const Team& team, const Step& step, int place, std::byte* mirror) {
  Move move = step.move;
  if (step.kind == Step::Kind::to_mirror) move.to.first = mirror + address_of(move.to.first);
  if (step.kind == Step::Kind::from_mirror) move.from.first = mirror + address_of(move.from.first);
  // Short moves fall to different warps, and wait for their loads side by side.
  perform((team.thread() + 2 * warp_width * place) % team.threads(), team.threads(), move);
}

/// For a whole team. Returns whether the call has not failed so far. After an alarm an op's input
/// may be poison, so nothing is posted.
template <class Team, int Steps, int Outputs>
KINGPOST_INLINE bool run_stage(const Team& team, const ProxyHandle& proxy,
                               const BasicStage<Steps, Outputs>& stage, StageScratch& scratch) {
  await_previous_kernel();
  if (stage.admits_at_start) admit_next_kernel();
  const bool leads = team.thread() == 0;
  bool is_healthy = !leads || !proxy.is_alarmed();
  if (leads) {
    const bool begins = stage.step_count != 0 && stage.steps[0].kind == Step::Kind::begin;
    is_healthy = is_healthy && (!begins || proxy.begin_call(stage.lane));
    scratch.slot = proxy.slot_of(stage.lane);
  }
  is_healthy = team.all(is_healthy);
  const int slot = scratch.slot;

  KINGPOST_NO_UNROLL
  for (int place = 0; place < stage.step_count; ++place) {
    const Step& step = stage.steps[place];
    if (!step.is_parallel) team.sync();
    if (step.kind == Step::Kind::serve) {
      is_healthy =
          proxy.serve(team, stage.lane, ring_of(slot), is_healthy, scratch.news, CopyingServer());
    } else if (step.kind == Step::Kind::post) {
      if (leads && is_healthy) proxy.post(step.announcement, step.op, slot + step.slot);
    } else if (step.kind != Step::Kind::begin && is_healthy) {
      run_move(team, step, place, proxy.shared->mirrors[ring_of(slot)]);
    }
  }
  admit_next_kernel();
  if (stage.ending == Ending::none) return is_healthy;

  // One block decides, so that an alarm which comes meanwhile spoils all of these outputs or none.
  // The barrier also puts the reads of the mirror before the slot's release.
  if (team.all(is_healthy && stage.ending == Ending::success && !(leads && proxy.is_alarmed()))) {
    if (leads && stage.is_last) proxy.end_call(stage.lane);
    return true;
  }
  // A call that the host broke off may have an op that nobody has waited for, and whose pieces the
  // network still writes.
  if (leads && stage.ending == Ending::failure) (void)proxy.await([] { return false; });
  if (leads) proxy.raise_alarm();
  team.sync();
  for (int i = 0; i < stage.output_count; ++i) set_all_bits(team, stage.outputs[i]);
  return false;
}

/// The argument of the blocks that serve a long op.
struct Service {
  ProxyHandle proxy;
  int lane;
};

struct ServiceScratch {
  ServerNews news;
  PieceIndex index;
};

/// For one whole block of them.
template <class Team>
KINGPOST_INLINE bool run_service(const Team& team, const Service& service, ServiceScratch& scratch,
                                 std::byte* warp_scratch) {
  const ProxyHandle& proxy = service.proxy;
  return proxy.serve(team, service.lane, ring_of(proxy.slot_of(service.lane)),
                     team.thread() != 0 || !proxy.is_alarmed(), scratch.news,
                     FullServer{scratch.index, warp_scratch});
}

}  // namespace kingpost::detail::multihost
