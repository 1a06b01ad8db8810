#include "describe.hpp"

#include <fstream>

#include "base/settings.hpp"
#include "base/system.hpp"
#include "executor.hpp"
#include "json.hpp"

namespace kingpost::bench {
namespace {

std::string cpu_name() {
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

std::string cuda_version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

// nlohmann/json finds these by name.
void to_json(Json& json, const Collective& collective) { json = collective.name; }
void to_json(Json& json, Buffers buffers) { json = name_of(buffers); }

void describe(const Settings& settings, const std::string& library_version) {
  const Device device = settings.placement.device;
  Json line = {{"version", library_version},
               {"device", settings.placement.gpu_for_each_rank ? "gpus" : device.to_string()},
               {"cores", detail::usable_cores()},
               {"hardware", cpu_name()},
               {"processes", settings.processes},
               {"tcp", settings.tcp},
               {"hosts", or_null(settings.hosts)},
               {"ranks", settings.ranks},
               {"collectives", settings.collectives},
               {"sizes", settings.sizes},
               {"buffers", settings.buffers},
               {"variants", settings.variants},
               {"type", name_of(settings.type)},
               {"op", name_of(settings.op)},
               {"order", settings.order == Order::any ? "any" : "rank"},
               {"offset", settings.offset_count},
               {"counts", settings.counts},
               {"skew", settings.skew_percent},
               {"max_blocks", or_null(settings.max_blocks)},
               {"calls", or_null(settings.calls)},
               {"repeats", settings.repeats},
               {"cold", settings.cold},
               {"eager", settings.eager},
               {"late", settings.late_us},
               {"timeout", settings.timeout.count()}};
  if (device.is_cuda()) {
    const GpuFacts gpu = gpu_facts(device);
    line["hardware"] = gpu.name;
    line["host_memory"] = detail::Settings::from_environment().host_memory;
    line["cuda_driver"] = cuda_version_text(gpu.driver_version);
    line["cuda_runtime"] = cuda_version_text(gpu.runtime_version);
  }
  print_line(line);
}

}  // namespace kingpost::bench
