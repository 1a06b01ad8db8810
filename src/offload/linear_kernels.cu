// out = x W^T + bias, with some strips of W in GPU memory and the rest in pinned host memory.
//
// A few blocks serve the host's strips and all others the GPU's, so neither stream waits for the
// other. In each block one warp fills a ring in shared memory, whose size bounds the reads in
// flight, and the others multiply. A sum runs over a slice of the columns in ascending order, and
// then over the slices. So neither a strip's memory nor its packing changes a bit.
#include "kingpost/atom/async_copy.cuh"
#include "offload/calls.hpp"
#include "offload/tensor_core.cuh"

namespace kingpost::detail::offload {
namespace {

/// Walks a block's passes, a stage at a time.
class Walk {
 public:
  KINGPOST_INLINE Walk(const LinearCall& call, const Side& side, int block)
      : call_(call), side_(side), pass_(block) {
    begin_pass();
  }

  int first_strip = 0;
  int strips = 0;
  int slice = 0;
  int first_token = 0;
  int step = 0;
  /// The stage's place in the ring, and the parity of its barriers.
  int stage = 0;
  std::uint32_t phase = 0;

  [[nodiscard]] KINGPOST_INLINE bool is_done() const { return strips == 0; }
  [[nodiscard]] KINGPOST_INLINE int steps() const {
    return smaller(side_.stage_steps, end_step_ - step);
  }
  [[nodiscard]] KINGPOST_INLINE bool ends_pass() const {
    return step + side_.stage_steps >= end_step_;
  }
  /// Whether at most so many stages of the block's work are left.
  [[nodiscard]] KINGPOST_INLINE bool ends_within(int stages) const {
    return pass_ + side_.blocks >= side_.groups * passes_of_group() &&
           step + stages * side_.stage_steps >= end_step_;
  }
  [[nodiscard]] KINGPOST_INLINE std::uint32_t stage_offset() const {
    return ring_offset + stage * side_.stage_bytes;
  }

  KINGPOST_INLINE void advance() {
    if (++stage == side_.stages) {
      stage = 0;
      phase ^= 1;
    }
    step += side_.stage_steps;
    if (step < end_step_) return;
    pass_ += side_.blocks;
    begin_pass();
  }

 private:
  [[nodiscard]] KINGPOST_INLINE int passes_of_group() const {
    return call_.slices * ((call_.tokens + tile_tokens - 1) / tile_tokens);
  }

  /// Passes that run side by side share a group, whose weights they then find in the cache.
  KINGPOST_INLINE void begin_pass() {
    const int each = passes_of_group();
    const int group = pass_ / each;
    const int even = side_.strips.count / side_.groups;
    const int longer = side_.strips.count - even * side_.groups;
    first_strip = side_.strips.first + group * even + smaller(group, longer);
    strips = group >= side_.groups ? 0 : even + (group < longer ? 1 : 0);
    slice = pass_ % call_.slices;
    first_token = pass_ % each / call_.slices * tile_tokens;
    const int runs = (call_.steps + aligned_steps - 1) / aligned_steps;
    step = slice * runs / call_.slices * aligned_steps;
    end_step_ = smaller((slice + 1) * runs / call_.slices * aligned_steps, call_.steps);
  }

  const LinearCall& call_;
  const Side& side_;
  int pass_;
  int end_step_ = 0;
};

/// A block's view of its work. It takes 8 * `Tiles` tokens at once.
template <class Format, int Tiles>
class LinearBlock {
 public:
  KINGPOST_INLINE LinearBlock(const LinearCall& call, std::byte* memory)
      : call_(call),
        side_(static_cast<int>(blockIdx.x) < call.host.blocks ? call.host : call.gpu),
        memory_(memory) {}

  KINGPOST_INLINE void run() const {
    const int block = static_cast<int>(blockIdx.x);
    // The shuffle tells the compiler that a warp's lanes agree, which keeps its walk out of their
    // registers.
    const int warp = __shfl_sync(~0U, static_cast<int>(threadIdx.x) / block_lanes, 0);
    if (threadIdx.x < stage_limit) {
      filled(lane()).create(block_lanes);
      emptied(lane()).create(product_warps);
      if constexpr (compiled_architecture >= 900) fence_before_bulk();
    }
    __syncthreads();
    const Walk walk(call_, side_, block < call_.host.blocks ? block : block - call_.host.blocks);
    warp == product_warps ? fetch(walk) : multiply(walk, warp);
  }

 private:
  static constexpr std::uint32_t step_bytes = 8 * Tiles * token_step_bytes;
  using WarpSums = Sums[2][Tiles];

  KINGPOST_INLINE static int lane() { return static_cast<int>(threadIdx.x) % block_lanes; }
  [[nodiscard]] KINGPOST_INLINE CopyBarrier filled(int stage) const {
    return {shared_address(memory_) + 8 * stage};
  }
  [[nodiscard]] KINGPOST_INLINE CopyBarrier emptied(int stage) const {
    return filled(stage_limit + stage);
  }
  [[nodiscard]] KINGPOST_INLINE std::uint32_t strip_bytes() const {
    return side_.stage_steps * side_.strips.block_bytes;
  }

  /// Of a token's 16-byte pieces in a step. Neighbouring tokens swap their halves, so that a warp
  /// reads them without bank conflicts.
  KINGPOST_INLINE static std::uint32_t piece_offset(std::uint32_t token, std::uint32_t piece) {
    return token * token_step_bytes + (piece ^ token % 2 * 4) * 16;
  }

  KINGPOST_INLINE void fetch(Walk walk) const {
    // No kernel writes weights, so the ring fills while the stream's previous kernel still runs.
    Walk ahead = walk;
    for (; ahead.phase == 0 && !ahead.is_done(); ahead.advance()) fetch_weights(ahead);
    if (&side_ == &call_.gpu) {
      for (int i = 0; i < call_.prefetch_stages && !ahead.is_done(); ++i, ahead.advance()) {
        if (lane() < ahead.strips) {
          prefetch(side_.strips.at(ahead.first_strip + lane(), ahead.step, call_.steps),
                   ahead.steps() * side_.strips.block_bytes);
        }
      }
    }
    await_previous_kernel();
    for (int issued = 0; !walk.is_done(); walk.advance(), ++issued) {
      // Any sooner, and the next layer's first reads would not fall into the pause between the two.
      if (walk.ends_within(call_.admission_stages)) admit_next_kernel();
      if (issued >= side_.stages) {
        emptied(walk.stage).wait(walk.phase ^ 1);
        fetch_weights(walk);
      }
      fetch_tokens(walk);
      filled(walk.stage).arrive_after_vectors();
    }
    await_vectors();
  }

  KINGPOST_INLINE void fetch_weights(const Walk& walk) const {
    const std::uint32_t bytes = walk.steps() * side_.strips.block_bytes;
    const auto each_strip = [&](auto copy) {
      const std::size_t pitch = static_cast<std::size_t>(call_.steps) * side_.strips.block_bytes;
      const std::byte* from = side_.strips.at(walk.first_strip, walk.step, call_.steps);
      std::uint32_t to = shared_address(memory_) + walk.stage_offset();
      for (int left = walk.strips; left > 0; --left, from += pitch, to += strip_bytes())
        copy(to, from);
    };
    if constexpr (compiled_architecture >= 900) {
      if (call_.uses_bulk) {
        if (is_elected()) {
          const CopyBarrier barrier = filled(walk.stage);
          expect_bulk(barrier, walk.strips * bytes);
          each_strip([&](std::uint32_t to, const std::byte* from) {
            fetch_bulk(to, from, bytes, barrier);
          });
        }
        __syncwarp();
        return;
      }
    }
    each_strip([&](std::uint32_t to, const std::byte* from) {
      for (std::uint32_t offset = lane() * 16; offset < bytes; offset += block_lanes * 16) {
        fetch_vector(to + offset, from + offset);
      }
    });
  }

  /// The rows of absent tokens stay as they are: their sums are never stored.
  KINGPOST_INLINE void fetch_tokens(const Walk& walk) const {
    const int tokens = smaller(call_.tokens - walk.first_token, 8 * Tiles);
    const int piece = lane() % 8;
    const std::byte* const first = call_.x + (walk.first_token + lane() / 8) * call_.x_pitch_bytes;
    std::uint32_t to = shared_address(memory_) + walk.stage_offset() + side_.tokens_offset +
                       piece_offset(lane() / 8, piece);
    for (int step = walk.step; step < walk.step + walk.steps(); ++step, to += step_bytes) {
      const int column = step * block_columns + 8 * piece;
      const int bytes = 2 * larger(smaller(call_.columns - column, 8), 0);
      const std::byte* from = first + (bytes == 0 ? 0 : 2 * column);
      const auto each_token = [&](auto copy) {
        KINGPOST_UNROLL
        for (int token = 0; token < 8 * Tiles; token += 4, from += 4 * call_.x_pitch_bytes) {
          if (token + lane() / 8 < tokens) copy(to + token * token_step_bytes);
        }
      };
      if ((step + 1) * block_columns <= call_.columns) {
        each_token([&](std::uint32_t place) { fetch_vector(place, from); });
      } else {
        each_token([&](std::uint32_t place) { fetch_vector(place, from, bytes); });
      }
    }
  }

  KINGPOST_INLINE void multiply(Walk walk, int warp) const {
    const int first = side_.pairs ? 2 * warp : warp;
    const int distance = side_.pairs ? 1 : product_warps;
    await_previous_kernel();
    while (!walk.is_done()) {
      const int own = first + distance < walk.strips ? 2 : first < walk.strips ? 1 : 0;
      WarpSums sums = {};
      for (;; walk.advance()) {
        filled(walk.stage).wait(walk.phase);
        if (own == 2) multiply_stage<2>(walk, first, distance, sums);
        if (own == 1) multiply_stage<1>(walk, first, distance, sums);
        __syncwarp();
        if (lane() == 0) emptied(walk.stage).arrive();
        if (walk.ends_pass()) break;
      }
      const int strip = walk.first_strip + first;
      if (own != 0 && (call_.slices == 1 || join_slices(walk.slice, strip, distance, own, sums))) {
        store(walk.first_token, strip, distance, own, sums);
      }
      walk.advance();
    }
  }

  template <int Own>
  KINGPOST_INLINE void multiply_stage(const Walk& walk, int first, int distance,
                                      WarpSums& sums) const {
    const std::byte* weights = memory_ + walk.stage_offset() + first * strip_bytes();
    const std::byte* tokens = memory_ + walk.stage_offset() + side_.tokens_offset;
    KINGPOST_NO_UNROLL
    for (int left = walk.steps(); left > 0; --left) {
      Fragments a[Own];
      KINGPOST_UNROLL
      for (int i = 0; i < Own; ++i) {
        const std::byte* const block = weights + i * distance * strip_bytes();
        // Only strips without a partner are ever packed.
        constexpr bool may_be_packed = Own == 1 && std::is_same_v<Format, BFloat16>;
        a[i] = may_be_packed ? read_block(block, side_.strips, lane()) : read_plain(block, lane());
      }
      // Products into one sum wait for each other, so several tiles take turns.
      constexpr int batch = Tiles < 4 ? Tiles : 4;
      KINGPOST_UNROLL
      for (int round = 0; round < 2 * Tiles; round += batch) {
        const int half = round / Tiles;
        const std::byte* const own = tokens + piece_offset(lane() / 4, 4 * half + lane() % 4);
        Quad b[batch];
        KINGPOST_UNROLL
        for (int j = 0; j < batch; ++j) {
          b[j] = load_value<Quad>(own + (round % Tiles + j) * std::ptrdiff_t{8 * token_step_bytes});
        }
        KINGPOST_UNROLL
        for (int i = 0; i < 2 * Own; ++i) {
          KINGPOST_UNROLL
          for (int j = 0; j < batch; ++j) {
            multiply_add<Format>(sums[i % Own][round % Tiles + j],
                                 a[i % Own].products[2 * half + i / Own], b[j].at[i / Own * 2],
                                 b[j].at[i / Own * 2 + 1]);
          }
        }
      }
      weights += side_.strips.block_bytes;
      tokens += step_bytes;
    }
  }

  /// Calls `visit(i, tile)` for the sums of this warp's strips.
  template <class Visit>
  KINGPOST_INLINE static void each_sum(int own, Visit visit) {
    KINGPOST_UNROLL
    for (int i = 0; i < 2; ++i) {
      KINGPOST_UNROLL
      for (int tile = 0; tile < Tiles; ++tile) {
        if (i < own) visit(i, tile);
      }
    }
  }

  /// Leaves this slice's sums for the warp that ends the strips' last one. That warp gets true,
  /// and the total in the order of the slices.
  KINGPOST_INLINE bool join_slices(int slice, int strip, int distance, int own,
                                   WarpSums& sums) const {
    const std::size_t strips = (call_.rows + strip_rows - 1) / strip_rows;
    const auto partial = [&](int of_slice, int i, int tile) {
      return reinterpret_cast<float4*>(call_.partials) +
             ((of_slice * strips + strip + i * distance) * Tiles + tile) * block_lanes + lane();
    };
    each_sum(own, [&](int i, int tile) {
      __stcg(partial(slice, i, tile), reinterpret<float4>(sums[i][tile]));
    });
    // The warp's barriers extend the first lane's release and acquire to all lanes. The count
    // wraps to zero for the next call.
    __syncwarp();
    std::uint32_t arrived = 0;
    if (lane() == 0) {
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(arrived)
                   : "l"(call_.arrivals + strip), "r"(call_.slices - 1)
                   : "memory");
    }
    __syncwarp();
    if (__shfl_sync(~0U, arrived, 0) != call_.slices - 1U) return false;
    each_sum(own, [&](int i, int tile) { sums[i][tile] = {}; });
    // Slices come in even numbers.
    constexpr int batch = Tiles <= 2 ? 2 : 1;
#pragma unroll 2
    for (int first = 0; first < call_.slices; first += batch) {
      each_sum(own, [&](int i, int tile) {
        KINGPOST_UNROLL
        for (int each = first; each < first + batch; ++each) {
          const auto part = reinterpret<Sums>(__ldcg(partial(each, i, tile)));
          KINGPOST_UNROLL
          for (int j = 0; j < 4; ++j) sums[i][tile].at[j] += part.at[j];
        }
      });
    }
    return true;
  }

  KINGPOST_INLINE void store(int first_token, int strip, int distance, int own,
                             const WarpSums& sums) const {
    KINGPOST_UNROLL
    for (int part = 0; part < 4; ++part) {
      const int row = (strip + part / 2 * distance) * strip_rows + part % 2 * 8 + lane() / 4;
      if (part / 2 >= own || row >= call_.rows) continue;
      const float bias = call_.bias == nullptr ? 0 : Format::widen(call_.bias[row]);
      KINGPOST_UNROLL
      for (int tile = 0; tile < Tiles; ++tile) {
        const float* const two = &sums[part / 2][tile].at[part % 2 * 2];
        const std::uint32_t pair = Format::narrow_pair(two[0] + bias, two[1] + bias);
        const int token = first_token + 8 * tile + lane() % 4 * 2;
        std::uint16_t* const to = call_.out + static_cast<std::size_t>(token) * call_.rows + row;
        if (token < call_.tokens) to[0] = static_cast<std::uint16_t>(pair);
        if (token + 1 < call_.tokens) to[call_.rows] = static_cast<std::uint16_t>(pair >> 16);
      }
    }
  }

  const LinearCall& call_;
  const Side& side_;
  std::byte* memory_;
};

// Two blocks fit on an SM, so that the next layer's can begin to fetch.
template <class Format, int Tiles>
__global__ __launch_bounds__(linear_threads, 2) void offload_linear_kernel(
    const __grid_constant__ LinearCall call) {
  extern __shared__ __align__(128) std::byte ring[];
  if constexpr (has_tensor_cores) LinearBlock<Format, Tiles>(call, ring).run();
}

/// Rows that do not exist come out as NaN.
__global__ void offload_lookup_kernel(const __grid_constant__ LookupCall call) {
  const int lane = static_cast<int>(threadIdx.x) % block_lanes;
  const std::size_t job = std::size_t{blockIdx.x} * lookup_warps + threadIdx.x / block_lanes;
  if (job >= call.count * call.steps) return;
  const std::size_t index = job / call.steps;
  const int step = static_cast<int>(job % call.steps);
  const std::int64_t wanted = call.indices[index];
  const bool exists = wanted >= 0 && wanted < call.rows;
  const int row = exists ? static_cast<int>(wanted) : 0;
  const Strips& strips = row / strip_rows < call.gpu.count ? call.gpu : call.host;
  const Fragments found = read_block(strips.at(row / strip_rows, step, call.steps), strips, lane);
  KINGPOST_UNROLL
  for (int i = 0; i < lane_weights; ++i) {
    const int column = step * block_columns + column_of(lane, i);
    if (row_of(lane, i) != row % strip_rows || column >= call.columns) continue;
    const std::uint32_t pair = found.products[i / 8].at[i / 2 % 4];
    call.out[index * call.columns + column] = exists ? pair >> i % 2 * 16 : 0xffff;
  }
}

template <class Format>
const void* kernel_for(int tokens) {
  return reinterpret_cast<const void*>(tokens == 8    ? offload_linear_kernel<Format, 1>
                                       : tokens == 16 ? offload_linear_kernel<Format, 2>
                                       : tokens == 32 ? offload_linear_kernel<Format, 4>
                                                      : offload_linear_kernel<Format, 8>);
}

}  // namespace

const void* linear_kernel(DataType type, int tokens) {
  return type == DataType::bfloat16 ? kernel_for<BFloat16>(tokens) : kernel_for<Float16>(tokens);
}

const void* lookup_kernel() { return reinterpret_cast<const void*>(offload_lookup_kernel); }

}  // namespace kingpost::detail::offload
