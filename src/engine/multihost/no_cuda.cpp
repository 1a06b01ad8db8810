#include "engine/multihost/steps.hpp"
#include "memory/gpus.hpp"

namespace kingpost::detail::multihost {

std::unique_ptr<Steps> make_gpu_steps(MultiHostGroup& /*network*/, LocalExecutor& local) {
  refuse_gpu(local.device().index());
}

}  // namespace kingpost::detail::multihost
