#include "memory/gpus.hpp"
#include "offload/operations.hpp"
#include "offload/steps.hpp"

namespace kingpost::detail::offload {

std::unique_ptr<Offloader> make_offloader(int device) { refuse_gpu(device); }

void run_on_gpu(const Step& /*step*/, int /*blocks*/, bool /*overlaps*/, Site site) {
  refuse_gpu(site.gpu);
}

void copy_on_gpu(std::byte* /*to*/, const std::byte* /*from*/, std::size_t /*bytes*/, Site site) {
  refuse_gpu(site.gpu);
}

void wait_on_gpu(CUevent_st* /*event*/, Site site) { refuse_gpu(site.gpu); }

}  // namespace kingpost::detail::offload
