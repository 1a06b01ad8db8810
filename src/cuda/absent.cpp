// Stands in for the GPU back end in a build without CUDA.
#include "communicator/backend.hpp"
#include "hosts/steps.hpp"
#include "remote/hands.hpp"
#include "text.hpp"

namespace kingpost {

namespace {

[[noreturn]] void refuse_gpu(int device) {
  detail::refuse(
      "device: cuda:", device,
      " needs a build with CUDA; install again with nvcc 12.8 or later on PATH, or use \"cpu\"");
}

}  // namespace

int gpu_count() { return 0; }
bool built_with_cuda() { return false; }

std::unique_ptr<detail::Backend> detail::make_cuda_backend(Group& /*group*/, int device) {
  refuse_gpu(device);
}

std::shared_ptr<detail::Hands> detail::make_gpu_hands(Backend& /*backend*/, int device) {
  refuse_gpu(device);
}

std::unique_ptr<detail::hosts::Steps> detail::hosts::make_gpu_steps(Network& /*network*/,
                                                                    Engine& local,
                                                                    std::size_t /*scratch_bytes*/) {
  refuse_gpu(local.device().index());
}

}  // namespace kingpost
