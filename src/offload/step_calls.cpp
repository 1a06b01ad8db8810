#include "offload/step_calls.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/rounding.hpp"
#include "base/text.hpp"
#include "kingpost/detail/team.hpp"
#include "offload/calls.hpp"
#include "offload/steps.hpp"

namespace kingpost::detail::offload {
namespace {

/// A load forgets half of its past in so many tokens.
constexpr float half_life_tokens = 64;
/// A round's share of the picks is not known here, so a grid of at most so many takes turns at it.
constexpr std::size_t most_product_blocks = 2048;
/// With 256 KiB in flight they fill the link. More would only lengthen its queue.
constexpr int fetching_blocks = 8;
/// Fewer, since a full queue slows the kernels that run beside them.
constexpr std::size_t read_ahead_blocks = 5;

void run(const Step& step, std::size_t blocks, bool overlaps, Site site) {
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int>::max()) {
    refuse("offload: the call needs ", blocks, " blocks; split it");
  }
  const int count = static_cast<int>(blocks);
  if (site.gpu >= 0) return run_on_gpu(step, count, overlaps, site);
  const DefaultArithmetic arithmetic;
  std::visit(
      [&]<class Arguments>(const Arguments& arguments) {
        typename Arguments::Scratch scratch;
        for (int index = 0; index < count; ++index)
          arguments.run(ThreadTeam(index, count), scratch);
      },
      step);
}

template <template <class> class Kind, class Call>
Step step_for(DataType type, const Call& call) {
  return type == DataType::bfloat16 ? Step(Kind<BFloat16>{call}) : Step(Kind<Float16>{call});
}

template <class Format>
using NarrowStage = ExpertStage<Format, 1>;
template <class Format>
using WideStage = ExpertStage<Format, wide_tiles>;

/// The sizes of a call of experts, for the worst picks, and the places in its workspace.
class ExpertSpace {
 public:
  ExpertSpace(const ExpertLayer& layer, const ExpertBuffers& buffers, std::byte* workspace)
      : start_(address_of(workspace)) {
    call.layer = layer;
    call.buffers = buffers;
    call.decay = std::exp2(-static_cast<float>(buffers.tokens) / half_life_tokens);
    call.tile_rows = buffers.tokens > tile_tokens ? 8 * wide_tiles : 8;
    const std::size_t picks = static_cast<std::size_t>(buffers.tokens) * buffers.picks;
    const std::size_t picked = std::clamp<std::size_t>(picks, 1, layer.experts);
    const std::size_t staged =
        std::clamp<std::size_t>(layer.staging_bytes / layer.slot_bytes(), 1, picked);
    most_tiles = picked + (std::max(picks, picked) - picked) / call.tile_rows;
    call.staging_slots = layer.fits_cache() ? 0 : static_cast<int>(staged);
    call.fetching_rounds = layer.fits_cache() ? 0 : static_cast<int>(divide_up(picked, staged));
    take(call.holds_cache, 1);
    take(call.rounds, call.fetching_rounds + 2);
    take(call.tiles, most_tiles);
    take(call.fetches, picked);
    take(call.pick_of_row, picks);
    take(call.activations, picks * layer.layouts[1].columns);
    take(call.results, picks * layer.layouts[1].rows);
    take(call.staging, call.staging_slots * layer.slot_bytes());
  }

  ExpertCall call = {};
  std::size_t most_tiles = 0;
  std::size_t bytes = 0;

 private:
  template <class T>
  void take(T*& array, std::size_t count) {
    array = std::bit_cast<T*>(start_ + bytes);
    bytes += round_up(count * sizeof(T), 256);
  }

  std::uintptr_t start_;
};

}  // namespace

void fetch(std::byte* to, const std::byte* from, std::size_t bytes, Site site) {
  if (site.gpu >= 0) return copy_on_gpu(to, from, bytes, site);
  std::memcpy(to, from, bytes);
}

// Their strips may have come on another stream, so these two do not start early.

void multiply(const Layout& layout, const Strips& strips, const std::uint16_t* x, int tokens,
              const std::uint16_t* bias, std::uint16_t* out, Site site) {
  const DenseCall call = {{layout, strips, x, nullptr, bias}, tokens, out};
  run(step_for<DenseProduct>(layout.type, call), strips.count * divide_up(tokens, 8), false, site);
}

void expand(const Layout& layout, const Strips& strips, std::uint16_t* out, Site site) {
  const std::size_t warps = static_cast<std::size_t>(strips.count) * layout.steps();
  run(step_for<Expansion>(layout.type, ExpansionCall{layout, strips, out}),
      divide_up(warps, step_warps), false, site);
}

std::size_t directory_bytes(std::size_t experts) {
  return sizeof(CacheHeader) + experts * sizeof(ExpertRecord);
}

void write_directory(std::span<const ExpertMatrix> matrices, int slots, std::byte* out) {
  store_value(out, CacheHeader{});
  for (int expert = 0; 2UL * expert < matrices.size(); ++expert) {
    const ExpertRecord record = {
        {matrices[2UL * expert], matrices[2UL * expert + 1]}, expert < slots ? expert : -1, 0};
    store_value(out + directory_bytes(expert), record);
  }
}

std::size_t workspace_bytes(const ExpertLayer& layer, int tokens, int picks) {
  ExpertBuffers buffers = {};
  buffers.tokens = tokens;
  buffers.picks = picks;
  return ExpertSpace(layer, buffers, nullptr).bytes;
}

void run_experts(const ExpertLayer& layer, const ExpertBuffers& buffers, std::byte* workspace,
                 const Ahead& ahead, CUevent_st* arrived, Site site) {
  if (buffers.tokens == 0) return;
  ExpertSpace space(layer, buffers, workspace);
  space.call.ahead = ahead;
  const DataType type = layer.layouts[0].type;
  const bool is_wide = space.call.tile_rows > 8;
  const int stages = 2 * space.call.fetching_rounds;
  const std::size_t groups = divide_up(
      std::max(layer.layouts[0].strips(), layer.layouts[1].strips()), is_wide ? step_warps : 1);
  const std::size_t multiplying = std::min(space.most_tiles * groups, most_product_blocks);
  run(ExpertPlan{space.call}, 1, false, site);
  if (arrived != nullptr) wait_on_gpu(arrived, site);
  for (int stage = 0; stage <= std::max(stages, 1); ++stage) {
    const ExpertStageCall call = {space.call, stage, stage < stages ? fetching_blocks : 0};
    run(is_wide ? step_for<WideStage>(type, call) : step_for<NarrowStage>(type, call),
        call.fetching_blocks + multiplying, stage > 0 || arrived == nullptr, site);
  }
  run(step_for<ExpertSum>(type, space.call),
      buffers.tokens * divide_up(layer.layouts[1].rows, std::size_t{step_warps} * block_lanes),
      true, site);
}

void guess_experts(const GuessCall& call, Site site) {
  run(step_for<ExpertGuess>(call.layer.layouts[0].type, call), 1, false, site);
}

void read_experts_ahead(const ExpertLayer& layer, const Ahead& ahead, Site site) {
  run(ExpertReadAhead{layer, ahead}, read_ahead_blocks, false, site);
}

}  // namespace kingpost::detail::offload
