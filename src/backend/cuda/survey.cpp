#include "backend/cuda/survey.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kingpost/kingpost.hpp"
#include "memory/cuda/allocation.hpp"
#include "tuning/nvlink.hpp"
#include "tuning/pcie.hpp"

namespace kingpost::detail {
namespace {

using Uuid = std::array<char, sizeof(CUuuid)>;

Uuid uuid_of(int ordinal) {
  CUdevice device = 0;
  CUuuid uuid = {};
  check(driver().get_device(&device, ordinal), "query a GPU");
  check(driver().device_uuid(&uuid, device), "query a GPU");
  return std::bit_cast<Uuid>(uuid);
}

struct GpuInfo {
  Uuid uuid;
  int multiprocessors;
  std::size_t granule_bytes;
  GpuModel model;
  FixedText<32> bus_id;
};

GpuInfo info_of(const Gpu& gpu) {
  cudaDeviceProp properties = {};
  check(cudaGetDeviceProperties(&properties, gpu.ordinal), "query a GPU");
  GpuInfo info = {uuid_of(gpu.ordinal),
                  properties.multiProcessorCount,
                  allocation_granule(gpu),
                  {.generation = properties.major},
                  {}};
  info.model.name.assign(properties.name);
  auto& bus_id = info.bus_id.characters;
  check(cudaDeviceGetPCIBusId(bus_id.data(), static_cast<int>(bus_id.size()), gpu.ordinal),
        "query a GPU");
  return info;
}

/// The number of another GPU, if this process can see it.
std::optional<int> find_peer(const Gpu& gpu, const Uuid& peer) {
  for (int ordinal = 0; ordinal < gpu_count(); ++ordinal) {
    if (ordinal != gpu.ordinal && uuid_of(ordinal) == peer) return ordinal;
  }
  return std::nullopt;
}

/// What CUDA says of another GPU. One that this process cannot see gets the benefit of the doubt:
/// mapping its memory will tell.
Reach ask_cuda(const Gpu& gpu, std::optional<int> peer) {
  if (!peer) return Reach::unknown_link;
  int reaches = 0;
  check(cudaDeviceCanAccessPeer(&reaches, gpu.ordinal, *peer), "query peer access");
  if (reaches == 0) return Reach::no_peer_access;
  // The sign of NVLink is that it carries every atomic operation.
  int atomics = 0;
  check(
      cudaDeviceGetP2PAttribute(&atomics, cudaDevP2PAttrNativeAtomicSupported, gpu.ordinal, *peer),
      "query peer access");
  return atomics != 0 ? Reach::nvlink : Reach::pcie;
}

/// NVML knows the links better, also those to hidden GPUs.
void ask_nvml(const GpuInfo& own, const std::vector<GpuInfo>& gpus, std::span<Reach> reach) {
  std::vector<std::size_t> peers;
  std::vector<std::string> bus_ids;
  for (std::size_t rank = 0; rank < gpus.size(); ++rank) {
    if (reach[rank] == Reach::same_gpu || is_obstacle(reach[rank])) continue;
    peers.push_back(rank);
    bus_ids.push_back(gpus[rank].bus_id.get());
  }
  if (peers.empty()) return;
  const std::optional<std::vector<bool>> joined = find_nvlinks(own.bus_id.get(), bus_ids);
  for (std::size_t index = 0; joined && index < peers.size(); ++index) {
    reach[peers[index]] = (*joined)[index] ? Reach::nvlink : Reach::pcie;
  }
}

void refine_pcie(const GpuInfo& own, const GpuInfo& peer, Reach& reach) {
  if (reach != Reach::pcie) return;
  const std::optional<PcieRoute> route = find_pcie_route(own.bus_id.get(), peer.bus_id.get());
  if (route == PcieRoute::through_switch) reach = Reach::pcie_switch;
  if (route == PcieRoute::between_roots) reach = Reach::pcie_between_roots;
}

/// Fills in the limits, which are the same on all ranks.
void find_limits(const std::vector<GpuInfo>& gpus, Machine& machine) {
  for (const GpuInfo& info : gpus) {
    // A streaming block takes a whole SM, and every rank's blocks must be resident at once. A rank
    // with a GPU to itself leaves room for a second communicator.
    const auto sharers = static_cast<int>(std::ranges::count(gpus, info.uuid, &GpuInfo::uuid));
    machine.block_capacity = std::clamp(info.multiprocessors / sharers, 1, machine.block_capacity);
    machine.default_block_capacity =
        std::clamp(info.multiprocessors / std::max(sharers, 2), 1, machine.default_block_capacity);
    machine.granule_bytes = std::max(machine.granule_bytes, info.granule_bytes);
  }
}

GpuModel common_model(const std::vector<GpuInfo>& gpus) {
  GpuModel model = gpus[0].model;
  for (const GpuInfo& info : gpus) {
    model.generation = std::min(model.generation, info.model.generation);
    if (info.model.name.get() != model.name.get()) model.name.assign("mixed GPUs");
  }
  return model;
}

}  // namespace

Survey survey_gpus(HostGroup& group, const Gpu& gpu, const Settings& settings) {
  const GpuInfo own = info_of(gpu);
  const std::vector<GpuInfo> gpus = group.all_gather("set-up", own);

  Survey survey = {{Topology::shared_gpu, block_limit, team_limit, 0, common_model(gpus)}, false};
  find_limits(gpus, survey.machine);
  const std::span reach = std::span(group.own_member().reach).first(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    if (gpus[rank].uuid == own.uuid) {
      reach[rank] = Reach::same_gpu;
      survey.shares_context |=
          rank != group.rank() && group.page().members[rank].process == group.own_member().process;
    } else {
      const std::optional<int> peer = find_peer(gpu, gpus[rank].uuid);
      if (!peer) survey.hidden.add(rank);
      reach[rank] = ask_cuda(gpu, peer);
      survey.machine.topology = Topology::peer_gpus;
    }
  }
  if (settings.host_memory) {
    std::ranges::fill(reach, Reach::host_memory_asked_for);
  } else if (gpu.attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) == 0) {
    std::ranges::fill(reach, Reach::cannot_export);
  }
  ask_nvml(own, gpus, reach);
  for (int rank = 0; rank < group.size(); ++rank) refine_pcie(own, gpus[rank], reach[rank]);

  const Reach worst = std::ranges::max(group.all_gather("set-up", std::ranges::max(reach)));
  if (is_obstacle(worst)) survey.machine.topology = Topology::host_memory;
  survey.machine.gpus.nvlink = worst == Reach::nvlink;
  return survey;
}

}  // namespace kingpost::detail
