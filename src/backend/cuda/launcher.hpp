// Loads the kernels, and launches the right one for a piece of work. The GPU must be current.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backend/backend.hpp"
#include "backend/cuda/kernel_launch.hpp"
#include "backend/cuda/kernels.hpp"
#include "tuning/reducers.hpp"

namespace kingpost::detail {

/// Has every Launcher call `load` as it is made, for the kernels of a layer above whose calls come
/// with no set-up step of their own. It must be a variable at namespace scope.
struct Preload {
  explicit Preload(void (*load)());
};

class Launcher {
 public:
  /// Throws std::invalid_argument if this build has no code for the GPU.
  explicit Launcher(const Gpu& gpu);

  [[nodiscard]] std::vector<AtomKind> atoms() const;
  /// Whether a call may start before the stream's previous kernel has ended.
  [[nodiscard]] bool overlaps(const Plan& plan) const {
    return architecture_ >= 90 && plan.admission != Admission::at_end;
  }
  /// CUDA loads a kernel at its first use, and may wait for running kernels to do so. If one of
  /// those waits for this rank, neither ever ends. So everything is loaded beforehand.
  void load(AtomKind atom);

  void launch(const Workspace& workspace, const CollectiveWork& work, cudaStream_t stream) const;
  void launch(const Program& program, const CollectiveWork& work, cudaStream_t stream) const;
  void launch(const Workspace& workspace, const ExchangeWork& work, cudaStream_t stream);
  void store_to_all(Workspace workspace, std::uint32_t offset, std::uint64_t word,
                    cudaStream_t stream) const;

 private:
  /// The threads of a block whose warps' scratch fits in shared memory.
  [[nodiscard]] int block_threads(std::uint32_t warp_scratch_bytes) const;
  [[nodiscard]] std::uint32_t shared_bytes(std::uint32_t warp_scratch_bytes) const;

  std::array<ReducerKernels, reducer_count> by_reducer_;
  CommonKernels common_;
  /// Of the code that the GPU runs, which may be older than the GPU: 90 for sm_90.
  int architecture_;
  std::size_t shared_bytes_;
  std::array<bool, gpu_atom_count> loaded_ = {};
  std::unique_ptr<ExchangeArguments<all_messages>> exchange_arguments_;
};

}  // namespace kingpost::detail
