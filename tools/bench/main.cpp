// kingpost-bench: times Kingpost or NCCL.
#include <atomic>
#include <chrono>
#include <optional>
#include <utility>

#include "bare_endpoint.hpp"
#include "describe.hpp"
#include "executor.hpp"
#include "kingpost_endpoint.hpp"
#include "nccl_endpoint.hpp"
#include "program.hpp"
#include "sweep.hpp"

namespace kingpost::bench {
namespace {

using Clock = std::chrono::steady_clock;

Endpoints make_kingpost_endpoints(const Settings& settings, std::span<const Device> devices) {
  Endpoints endpoints;
  for (Communicator& communicator : local(devices, kingpost_options(settings))) {
    endpoints.push_back(make_kingpost_endpoint(std::move(communicator), settings));
  }
  return endpoints;
}

bool run_threads(const Settings& settings, int size, const std::optional<NcclApi>& nccl,
                 Watchdog& watchdog) {
  watchdog.begin_slow_step("setting up " + std::to_string(size) + " ranks");
  const std::vector<Device> devices = settings.placement.devices(size);
  for (const Device device : devices) {
    if (device.is_cuda()) create_context(device);
  }
  const auto start = Clock::now();
  Endpoints endpoints = nccl                         ? make_nccl_endpoints(*nccl, devices)
                        : settings.library == "bare" ? make_bare_endpoints(devices[0], size)
                                                     : make_kingpost_endpoints(settings, devices);
  const Seconds setup = Clock::now() - start;

  std::atomic<bool> all_right = true;
  run_on_threads(size, [&](const Team& team) {
    if (!run_sweep(settings, team, setup, std::move(endpoints[team.rank]), watchdog))
      all_right = false;
  });
  return all_right;
}

std::unique_ptr<Endpoint> join_processes(const Settings& settings, Communicator& meeting,
                                         Device device, const std::optional<NcclApi>& nccl) {
  const std::string host =
      "host " + std::to_string(settings.host_of(meeting.rank(), meeting.size()));
  if (nccl) return make_nccl_endpoint(*nccl, meeting, host);
  Options options = kingpost_options(settings);
  options.host = host;
  set_default_variable("UCX_NET_DEVICES", "lo");
  return make_kingpost_endpoint(init(device, options), settings);
}

bool run_process(const Settings& settings, const std::optional<NcclApi>& nccl, Watchdog& watchdog) {
  // The ranks meet on a communicator of their own, which no forced plan touches.
  Communicator meeting = init(Device::cpu(), {.timeout = settings.timeout + Seconds(30)});
  const auto share = [&](double value) {
    std::vector<double> values(static_cast<std::size_t>(meeting.size()));
    meeting.all_gather(ConstArray(&value, 1), values);
    return values;
  };
  const Team team = {meeting.rank(), meeting.size(), share};
  const Device device = settings.placement.devices(team.size)[team.rank];
  if (device.is_cuda()) create_context(device);
  team.barrier();
  if (team.rank == 0) watchdog.begin_slow_step("setting up");
  const auto start = Clock::now();
  std::unique_ptr<Endpoint> endpoint = join_processes(settings, meeting, device, nccl);
  return run_sweep(settings, team, Clock::now() - start, std::move(endpoint), watchdog);
}

bool run(Arguments arguments) {
  // The operands are small whole numbers, which would pack better than real data does.
  set_default_variable("KINGPOST_PACK", "0");
  const Settings settings = parse_settings(arguments);
  const auto nccl = settings.library == "nccl" ? std::optional(load_nccl(settings)) : std::nullopt;
  if (settings.describe) {
    describe(settings, nccl ? nccl->version_text() : version());
    return true;
  }
  Watchdog watchdog(settings.timeout);
  if (settings.processes) return run_process(settings, nccl, watchdog);
  bool all_right = true;
  for (const int size : settings.ranks) {
    all_right = run_threads(settings, size, nccl, watchdog) && all_right;
  }
  return all_right;
}

}  // namespace
}  // namespace kingpost::bench

int main(int argc, char** argv) {
  return kingpost::bench::run_program(argc, argv, kingpost::bench::run);
}
