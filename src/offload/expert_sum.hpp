// The last step of a layer of experts, which also gives the cache back.
#pragma once

#include "offload/expert_call.hpp"
#include "offload/strip_product.hpp"

namespace kingpost::detail::offload {

/// Adds each token's results in the order of its picks. A pick that names no expert makes it NaN. A
/// thread for each output.
template <class Format>
struct ExpertSum : ExpertCall {
  struct Scratch {};
  static constexpr int resident_blocks = 4;

  template <class Team>
  KINGPOST_INLINE void run(const Team& team, Scratch& /*scratch*/) const {
    constexpr int threads = step_warps * block_lanes;
    await_previous_kernel();
    admit_next_kernel();
    // The steps that used the cache have ended.
    if (team.index() == 0 && team.thread() == team.threads() - 1 && *holds_cache) {
      fence_locally();
      store_relaxed(&layer.header->is_held, 0);
    }
    const int hidden = layer.layouts[1].rows;
    const int blocks = (hidden - 1) / threads + 1;
    const std::size_t token = team.index() / blocks;
    const int first = team.index() % blocks * threads;
    on_threads(team, smaller(hidden - first, threads), [&](int i) {
      float sum = 0;
      KINGPOST_NO_UNROLL
      for (int done = 0; done < buffers.picks; done += batch) {
        sum = add_batch(sum, token * buffers.picks + done, buffers.picks - done, first + i);
      }
      buffers.out[token * hidden + first + i] =
          static_cast<std::uint16_t>(round_pair<Format>(sum, 0));
    });
  }

 private:
  static constexpr int batch = 8;

  /// The loads of a batch of picks are in flight together.
  [[nodiscard]] KINGPOST_INLINE float add_batch(float sum, std::size_t first_pick, int left,
                                                int column) const {
    std::int64_t experts[batch];
    float weights[batch];
    std::uint16_t values[batch];
    KINGPOST_UNROLL
    for (int i = 0; i < batch; ++i) {
      const std::size_t pick = first_pick + smaller(i, left - 1);
      experts[i] = buffers.ids[pick];
      weights[i] = weight_of(pick);
      values[i] = results[pick * layer.layouts[1].rows + column];
    }
    KINGPOST_UNROLL
    for (int i = 0; i < batch; ++i) {
      if (i >= left || experts[i] == -1) continue;
      const bool exists = experts[i] >= 0 && experts[i] < layer.experts;
      sum += weights[i] * Format::widen(exists ? values[i] : 0xffff);
    }
    return sum;
  }

  [[nodiscard]] KINGPOST_INLINE float weight_of(std::size_t pick) const {
    return buffers.weights_are_floats
               ? load_value<float>(buffers.weights + pick * sizeof(float))
               : Format::widen(load_value<std::uint16_t>(buffers.weights + pick * 2));
  }
};

}  // namespace kingpost::detail::offload
