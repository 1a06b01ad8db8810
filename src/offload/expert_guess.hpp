// Reads experts ahead of their layer's call, while the link would otherwise idle.
//
// A model's hidden state changes little from layer to layer, so a router can guess its picks from
// the input of the layer before. A kernel on a second stream then copies the missing ones to a
// buffer, the likeliest first, until the layer's plan stops it. The call takes from there whichever
// chunks it needs, so a guess changes only its time.
#pragma once

#include <cmath>

#include "offload/expert_call.hpp"
#include "offload/ranking.hpp"

namespace kingpost::detail::offload {

/// Its vectors are aligned to 16 bytes, and their length is a multiple of 8.
struct Router {
  /// Its weight and bias are floats, or of the layer's type.
  bool has_floats;
  /// [experts][hidden]
  const std::byte* weight;
  /// These two may be null. The first is added to a logit, and the second to its sigmoid.
  const std::byte* bias;
  const float* correction;
};

struct GuessCall {
  ExpertLayer layer;
  Router router;
  /// One token.
  const std::uint16_t* x;
  int picks;
  Guess* guess;
};

/// In one block: lists the token's picks that are not in the cache.
template <class Format>
struct ExpertGuess : GuessCall {
  static constexpr int resident_blocks = 1;

  struct Scratch {
    float score[expert_limit];
    std::int16_t by_score[expert_limit];
  };

  template <class Team>
  KINGPOST_INLINE void run(const Team& team, Scratch& scratch) const {
    on_warps(team, layer.experts, [&](int expert) {
      const float score =
          router.has_floats ? score_of<float>(expert) : score_of<std::uint16_t>(expert);
      // With a NaN, two experts could have one rank.
      if (lane() == 0) scratch.score[expert] = std::isnan(score) ? 0 : score;
    });
    team.sync();
    on_threads(team, layer.experts, [&](int expert) {
      const int rank = rank_of(expert, layer.experts, [&](int i) { return -scratch.score[i]; });
      // A call on another stream may be changing the cache, so the slot is read once.
      const bool is_missing = layer.records()[expert].slot < 0;
      scratch.by_score[rank] = static_cast<std::int16_t>(is_missing ? expert : -1);
    });
    team.sync();
    on_warps(team, 1, [&](int /*warp*/) { write_list(scratch); });
  }

 private:
  template <class T>
  struct alignas(16) Eight {
    T at[8];
  };

  KINGPOST_INLINE static float widen(float value) { return value; }
  KINGPOST_INLINE static float widen(std::uint16_t value) { return Format::widen(value); }

  /// For a whole warp.
  template <class Weight>
  [[nodiscard]] KINGPOST_INLINE float score_of(int expert) const {
    const std::size_t count = layer.layouts[0].columns / 8;
    const auto* const row = reinterpret_cast<const Eight<Weight>*>(router.weight) + expert * count;
    constexpr std::size_t batch = 8;
    float sum = 0;
    KINGPOST_NO_UNROLL
    for (std::size_t first = lane(); first < count; first += batch * warp_width) {
      Eight<Weight> weights[batch];
      Eight<std::uint16_t> inputs[batch];
      KINGPOST_UNROLL
      for (std::size_t i = 0; i < batch; ++i) {
        const std::size_t index = smaller(first + i * warp_width, count - 1);
        weights[i] = row[index];
        inputs[i] = reinterpret_cast<const Eight<std::uint16_t>*>(x)[index];
      }
      KINGPOST_UNROLL
      for (std::size_t i = 0; i < 8 * batch; ++i) {
        if (first + i / 8 * warp_width >= count) continue;
        sum += widen(weights[i / 8].at[i % 8]) * widen(inputs[i / 8].at[i % 8]);
      }
    }
    for (int bit = 1; bit < warp_width; bit *= 2) {
      sum += reinterpret<float>(from_lane(reinterpret<std::uint32_t>(sum), lane() ^ bit));
    }
    if (router.bias != nullptr) sum += widen(reinterpret_cast<const Weight*>(router.bias)[expert]);
    return router.correction == nullptr ? sum : 1 / (1 + expf(-sum)) + router.correction[expert];
  }

  /// For a whole warp.
  KINGPOST_INLINE void write_list(const Scratch& scratch) const {
    const auto is_listed = [&](int rank) -> std::uint32_t { return scratch.by_score[rank] >= 0; };
    const std::uint32_t count =
        scan(smaller(picks, layer.experts), is_listed, [&](int rank, std::uint32_t before) {
          if (is_listed(rank) == 0) return;
          guess->experts[before] = scratch.by_score[rank];
          guess->place[scratch.by_score[rank]] = static_cast<std::int16_t>(before + 1);
        });
    if (lane() == 0) guess->count = count;
  }
};

/// Each warp takes the guess's next chunk, until none is left or the layer's call has begun.
struct ExpertReadAhead {
  struct Scratch {};
  static constexpr int resident_blocks = 4;

  ExpertLayer layer;
  Ahead ahead;

  template <class Team>
  KINGPOST_INLINE void run(const Team& /*team*/, Scratch& /*scratch*/) const {
    const std::uint32_t each = layer.chunks(0) + layer.chunks(1);
    const std::uint32_t end = smaller(ahead.guess->count * each, ahead.capacity);
    KINGPOST_NO_UNROLL
    for (std::uint32_t chunk = take_ticket(); chunk < end; chunk = take_ticket()) {
      const int which = chunk % each < layer.chunks(0) ? 0 : 1;
      const std::uint32_t start = (chunk % each - which * layer.chunks(0)) * chunk_bytes;
      const ExpertMatrix& matrix =
          layer.records()[ahead.guess->experts[chunk / each]].matrices[which];
      if (start >= matrix.bytes) continue;
      copy_chunk(ahead.chunk(chunk), matrix.host + start, matrix.bytes - start, [] {});
    }
  }

 private:
  [[nodiscard]] KINGPOST_INLINE std::uint32_t take_ticket() const {
    const std::uint64_t ticket = lane() == 0 ? fetch_add(&ahead.guess->ticket, 1) : 0;
    return from_lane(static_cast<std::uint32_t>(ticket), 0);
  }
};

}  // namespace kingpost::detail::offload
