// Stands in for the GPU back end in a build without CUDA.
#include "communicator/backend.hpp"
#include "text.hpp"

namespace kingpost {

int gpu_count() { return 0; }
bool built_with_cuda() { return false; }

std::unique_ptr<detail::Backend> detail::make_cuda_backend(Group& /*group*/, int device) {
  refuse("device: cuda:", device,
         " needs a build with CUDA; install again with nvcc 12.8 or later on PATH, or use \"cpu\"");
}

}  // namespace kingpost
