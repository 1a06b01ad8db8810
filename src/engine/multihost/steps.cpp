#include "engine/multihost/steps.hpp"

#include <algorithm>
#include <bit>
#include <future>

namespace kingpost::detail::multihost {

/// A CPU's chunks stay in its cache, and a GPU's keep the network busy between its kernels.
std::size_t scratch_bytes(const JobInfo& job, int buffers) {
  // What a fused operation may count on, such as for one row.
  constexpr std::size_t least_bytes = std::size_t{64} << 10;
  std::size_t bytes =
      std::max<std::size_t>(job.infos[0].on_gpu ? 8 << 20 : 2 << 20, job.infos.size() * (32 << 10));
  for (const RankInfo& info : job.infos) {
    if (info.workspace_bytes != 0) bytes = std::min(bytes, info.workspace_bytes / 2 / buffers);
  }
  return std::max(std::bit_floor(bytes), least_bytes);
}

void run_beside(MultiHostGroup& network, const std::function<void()>& remote,
                const NearbyMessages& nearby) {
  std::future<void> thread = std::async(std::launch::async, remote);
  nearby(nullptr, nullptr);
  while (thread.wait_for(std::chrono::milliseconds(10)) == std::future_status::timeout) {
    network.heed_interrupt();
  }
  thread.get();
}

}  // namespace kingpost::detail::multihost
