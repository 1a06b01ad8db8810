// A tile of C = A x transpose(B) on tensor cores, by eight warps, for sm_80 and later. It knows
// nothing of communication. A is [m, k] and B is [n, k], in bf16, with sums in fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_pipeline.h>

#include <cstddef>

namespace example {

using Bf16 = __nv_bfloat16;

class ProductTile {
 public:
  static constexpr int side = 128;
  static constexpr int depth = 64;
  static constexpr int warps = 8;
  static constexpr int stages = 3;
  /// The padding keeps the eight rows of a fragment in different banks.
  static constexpr int operand_pitch = depth + 8;
  static constexpr int result_pitch = side + 8;

  struct Operands {
    alignas(16) Bf16 values[stages][2][side][operand_pitch];
  };
  struct Result {
    alignas(16) Bf16 values[side][result_pitch];
  };

  /// For the block's first eight warps, which meet in `sync`. `a` and `b` are the tile's first
  /// rows.
  template <class Sync>
  __device__ ProductTile(const Bf16* a, const Bf16* b, int k, Operands& operands, Sync sync) {
    const int steps = k / depth;
    const auto fetch = [&](int step) {
      if (step < steps) {
        fetch_operand(operands.values[step % stages][0], a + std::ptrdiff_t{step} * depth, k);
        fetch_operand(operands.values[step % stages][1], b + std::ptrdiff_t{step} * depth, k);
      }
      __pipeline_commit();
    };
    sync();
    for (int step = 0; step < stages - 1; ++step) fetch(step);
    for (int step = 0; step < steps; ++step) {
      __pipeline_wait_prior(stages - 2);
      sync();
      fetch(step + stages - 1);
      multiply(operands.values[step % stages][0], operands.values[step % stages][1]);
    }
  }

  __device__ void store(Result& result) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int row = first_row() + 16 * i + lane() / 4;
        const int column = first_column() + 8 * j + lane() % 4 * 2;
        const float (&sums)[4] = sums_[i][j];
        *reinterpret_cast<__nv_bfloat162*>(&result.values[row][column]) =
            __floats2bfloat162_rn(sums[0], sums[1]);
        *reinterpret_cast<__nv_bfloat162*>(&result.values[row + 8][column]) =
            __floats2bfloat162_rn(sums[2], sums[3]);
      }
    }
  }

 private:
  using Operand = Bf16[side][operand_pitch];

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }
  // A warp has 64 rows of 32 columns.
  __device__ static int first_row() { return static_cast<int>(threadIdx.x / 32 % 2 * 64); }
  __device__ static int first_column() { return static_cast<int>(threadIdx.x / 64 * 32); }

  __device__ static void fetch_operand(Operand& to, const Bf16* from, int k) {
    const unsigned column = threadIdx.x % 8 * 8;
#pragma unroll
    for (unsigned first = 0; first < side; first += warps * 4) {
      const unsigned row = first + threadIdx.x / 8;
      __pipeline_memcpy_async(&to[row][column], from + std::size_t{row} * k + column, 16);
    }
  }

  /// Four blocks of 8 x 8, of which each lane names one row.
  __device__ static void load_fragments(unsigned (&to)[4], const Bf16* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(static_cast<unsigned>(__cvta_generic_to_shared(row)))
                 : "memory");
  }

  __device__ void multiply(const Operand& a, const Operand& b) {
#pragma unroll
    for (int first = 0; first < depth; first += 16) {
      unsigned rows[4][4];
      unsigned columns[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        load_fragments(rows[i], &a[first_row() + 16 * i + lane() % 16][first + lane() / 16 * 8]);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        load_fragments(
            columns[j],
            &b[first_column() + 16 * j + lane() / 16 * 8 + lane() % 8][first + lane() / 8 % 2 * 8]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          accumulate(sums_[i][j], rows[i], &columns[j / 2][std::ptrdiff_t{j} % 2 * 2]);
      }
    }
  }

  __device__ static void accumulate([[maybe_unused]] float (&sums)[4],
                                    [[maybe_unused]] const unsigned (&a)[4],
                                    [[maybe_unused]] const unsigned* b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#endif
  }

  float sums_[4][4][4] = {};
};

}  // namespace example
