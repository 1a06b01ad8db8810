// The first step of a layer of experts, in one block: sorts the picks by expert, updates the
// cache's loads, and decides which slot each picked expert is read from, and in which round.
//
// A missing expert crosses the link anyway, so it enters the cache at no cost. It does if its load
// is above that of the expert that it would replace.
#pragma once

#include "kingpost/detail/team.hpp"
#include "kingpost/detail/warp.hpp"
#include "offload/expert_call.hpp"
#include "offload/ranking.hpp"

namespace kingpost::detail::offload {

struct ExpertPlan : ExpertCall {
  static constexpr int resident_blocks = 1;

  struct List {
    int size;
    std::int16_t experts[expert_limit];
  };

  struct Scratch {
    /// One more than the index of a pick that names no expert.
    std::uint64_t bad_pick;
    bool has_cache;
    // By expert.
    std::uint32_t rows[expert_limit];
    std::uint32_t next_row[expert_limit];
    float load[expert_limit];
    /// As the call found it.
    std::int16_t cached_in[expert_limit];
    /// Staging slots are numbered after the cache's.
    std::int16_t read_from[expert_limit];
    std::int16_t round[expert_limit];
    List picked;
    List missing;
    List replaceable;
    /// The last two lists, from the lowest load up.
    std::int16_t missing_by_load[expert_limit];
    std::int16_t replaceable_by_load[expert_limit];
  };

  template <class Team>
  KINGPOST_INLINE void run(const Team& team, Scratch& scratch) const {
    admit_next_kernel();
    // Each phase reads what the one before it wrote.
    on_threads(team, layer.experts, [&](int expert) { scratch.rows[expert] = 0; });
    if (team.thread() == 0) scratch.bad_pick = 0;
    team.sync();
    if (team.thread() == team.threads() - 1) take_cache(scratch);
    if (team.thread() == team.threads() / 2 && ahead.guess != nullptr) stop_reading_ahead();
    each_pick(team, scratch, [&](int /*pick*/, int expert) { add(&scratch.rows[expert], 1); });
    team.sync();
    on_threads(team, layer.experts, [&](int expert) { update_load(scratch, expert); });
    team.sync();
    on_warps(team, 4, [&](int list) { make_list(scratch, list); });
    team.sync();
    sort(team, scratch, scratch.missing, scratch.missing_by_load);
    sort(team, scratch, scratch.replaceable, scratch.replaceable_by_load);
    team.sync();
    on_threads(team, scratch.missing.size, [&](int rank) { place(scratch, rank); });
    team.sync();
    on_threads(team, scratch.picked.size, [&](int picked) { write_expert(scratch, picked); });
    on_last_threads(team, fetching_rounds + 2, [&](int round) {
      rounds[round] = count_before(scratch, round, 0);
      return true;
    });
    team.sync();
    each_pick(team, scratch,
              [&](int pick, int expert) { pick_of_row[add(&scratch.next_row[expert], 1)] = pick; });
    if (team.thread() == 0 && scratch.bad_pick != 0) raise(static_cast<int>(scratch.bad_pick - 1));
  }

 private:
  /// A call that finds another running, as from another stream, fetches all its experts.
  KINGPOST_INLINE void take_cache(Scratch& scratch) const {
    const bool holds = !layer.fits_cache() && fetch_or(&layer.header->is_held, 1) == 0;
    // With the release in ExpertSum, this orders the call after the one that last held the cache.
    if (holds) fence_locally();
    *holds_cache = holds;
    scratch.has_cache = layer.fits_cache() || holds;
  }

  KINGPOST_INLINE void stop_reading_ahead() const {
    const std::uint64_t ticket = fetch_or(&ahead.guess->ticket, Guess::stopped);
    // A call that is tried again finds it stopped.
    if (ticket >= Guess::stopped) return;
    ahead.guess->claimed = smaller(static_cast<std::uint32_t>(ticket), ahead.capacity);
  }

  template <class Team, class Visit>
  KINGPOST_INLINE void each_pick(const Team& team, Scratch& scratch, Visit visit) const {
    on_threads(team, buffers.tokens * buffers.picks, [&](int pick) {
      const std::int64_t expert = buffers.ids[pick];
      if (expert >= 0 && expert < layer.experts) {
        visit(pick, static_cast<int>(expert));
      } else if (expert != -1) {
        fetch_max(&scratch.bad_pick, pick + 1);
      }
    });
  }

  KINGPOST_INLINE void raise(int pick) const {
    buffers.alarm.raise(
        {FaultKind::bad_expert, pick / buffers.picks, 0, buffers.ids[pick], layer.experts});
  }

  KINGPOST_INLINE void update_load(Scratch& scratch, int expert) const {
    ExpertRecord& record = layer.records()[expert];
    float load = 0;
    if (scratch.has_cache && !layer.fits_cache()) {
      const float share =
          static_cast<float>(scratch.rows[expert]) / static_cast<float>(buffers.tokens);
      load = record.load = decay * record.load + (1 - decay) * share;
    }
    scratch.load[expert] = load;
    scratch.cached_in[expert] = static_cast<std::int16_t>(scratch.has_cache ? record.slot : -1);
    scratch.read_from[expert] = scratch.cached_in[expert];
    scratch.round[expert] = 0;
  }

  /// For a whole warp.
  KINGPOST_INLINE void make_list(Scratch& scratch, int which) const {
    if (which == 3) {
      scan(
          layer.experts, [&](int expert) { return scratch.rows[expert]; },
          [&](int expert, std::uint32_t before) { scratch.next_row[expert] = before; });
      return;
    }
    List& list = which == 0 ? scratch.picked : which == 1 ? scratch.missing : scratch.replaceable;
    const auto belongs = [&](int expert) -> std::uint32_t {
      const bool is_picked = scratch.rows[expert] != 0;
      const bool is_cached = scratch.cached_in[expert] >= 0;
      // A picked expert's slot is free only after round 1.
      return which == 0   ? is_picked
             : which == 1 ? is_picked && !is_cached
                          : is_cached && (!is_picked || fetching_rounds > 1);
    };
    const std::uint32_t size = scan(layer.experts, belongs, [&](int expert, std::uint32_t before) {
      if (belongs(expert) != 0) list.experts[before] = static_cast<std::int16_t>(expert);
    });
    if (lane() == 0) list.size = static_cast<int>(size);
  }

  template <class Team>
  KINGPOST_INLINE static void sort(const Team& team, const Scratch& scratch, const List& list,
                                   std::int16_t* by_load) {
    if (scratch.missing.size == 0) return;
    const auto load_of = [&](int i) { return scratch.load[list.experts[i]]; };
    on_threads(team, list.size,
               [&](int i) { by_load[rank_of(i, list.size, load_of)] = list.experts[i]; });
  }

  /// The highest load among the missing meets the lowest in the cache, and so on. So those that
  /// stay out have the first ranks, which number their staging slots.
  KINGPOST_INLINE void place(Scratch& scratch, int rank) const {
    const int expert = scratch.missing_by_load[rank];
    const int from_top = scratch.missing.size - 1 - rank;
    const int rival =
        from_top < scratch.replaceable.size ? scratch.replaceable_by_load[from_top] : -1;
    if (rival < 0 || scratch.load[expert] <= scratch.load[rival]) {
      scratch.read_from[expert] = static_cast<std::int16_t>(layer.slots + rank % staging_slots);
      scratch.round[expert] = static_cast<std::int16_t>(1 + rank / staging_slots);
      return;
    }
    scratch.read_from[expert] = scratch.cached_in[rival];
    scratch.round[expert] =
        static_cast<std::int16_t>(scratch.rows[rival] == 0 ? 1 : fetching_rounds);
    layer.records()[expert].slot = scratch.cached_in[rival];
    layer.records()[rival].slot = -1;
  }

  /// The tiles and fetches of earlier rounds, and of this round's first `picked` experts.
  [[nodiscard]] KINGPOST_INLINE Round count_before(const Scratch& scratch, int round,
                                                   int picked) const {
    Round before = {};
    for (int i = 0; i < scratch.picked.size; ++i) {
      const int expert = scratch.picked.experts[i];
      if (scratch.round[expert] >= round + (i < picked ? 1 : 0)) continue;
      before.first_tile += (static_cast<int>(scratch.rows[expert]) - 1) / tile_rows + 1;
      before.first_fetch += scratch.cached_in[expert] < 0 ? 1 : 0;
    }
    return before;
  }

  KINGPOST_INLINE void write_expert(const Scratch& scratch, int picked) const {
    const int expert = scratch.picked.experts[picked];
    const int rows = static_cast<int>(scratch.rows[expert]);
    const int index = scratch.read_from[expert];
    std::byte* const slot = index < layer.slots
                                ? layer.cache + index * layer.slot_bytes()
                                : staging + (index - layer.slots) * layer.slot_bytes();
    Round own = count_before(scratch, scratch.round[expert], picked);
    for (int row = 0; row < rows; row += tile_rows) {
      tiles[own.first_tile++] = {slot, expert, static_cast<int>(scratch.next_row[expert]) + row,
                                 smaller(rows - row, tile_rows)};
    }
    fetch_add(&layer.header->picks, rows);
    if (scratch.cached_in[expert] >= 0) {
      fetch_add(&layer.header->hits, rows);
      return;
    }
    fetches[own.first_fetch] = {slot, expert};
    const ExpertMatrix* const matrices = layer.records()[expert].matrices;
    fetch_add(&layer.header->fetched_bytes, std::uint64_t{matrices[0].bytes} + matrices[1].bytes);
  }
};

}  // namespace kingpost::detail::offload
