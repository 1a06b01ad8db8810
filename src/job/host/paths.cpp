#include "job/host/paths.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace kingpost {

const char* name_of(PathKind kind) {
  constexpr std::array names = {"shared_memory", "same_gpu", "peer_memory", "host_memory",
                                "network"};
  return names.at(static_cast<std::size_t>(kind));
}

namespace detail {
namespace {

PeerPath path_for(Reach reach, const Member& member) {
  const auto host = [](std::string reason) {
    return PeerPath{PathKind::host_memory, std::move(reason)};
  };
  switch (reach) {
    case Reach::shared_memory:
      return {PathKind::shared_memory, "they are on the CPU of one host"};
    case Reach::same_gpu:
      return {PathKind::same_gpu, "they are on one GPU"};
    case Reach::nvlink:
      return {PathKind::peer_memory, "NVLink joins their GPUs"};
    case Reach::pcie_switch:
      return {PathKind::peer_memory, "a PCIe switch joins their GPUs"};
    case Reach::pcie_between_roots:
      return {PathKind::peer_memory,
              "their GPUs have peer access across PCIe root complexes, without NVLink"};
    case Reach::pcie:
      return {PathKind::peer_memory, "their GPUs have peer access, without NVLink"};
    case Reach::unknown_link:
      return {PathKind::peer_memory, "the driver maps a hidden GPU's memory, over an unknown link"};
    case Reach::host_memory_asked_for:
      return host("KINGPOST_MEMORY is host");
    case Reach::cannot_export:
      return host("the driver cannot export a GPU's memory");
    case Reach::no_peer_access:
      return host("their GPUs have no peer access");
    case Reach::mapping_refused:
      return host(member.refusal.get());
    case Reach::hidden_mapping_refused:
      return host(text("one's GPU is hidden from the other (", member.refusal.get(),
                       "); let every rank see all of the job's GPUs"));
    case Reach::writes_lost:
      return host("writes between their GPUs are lost; check the IOMMU and PCIe ACS");
    case Reach::reads_wrong:
      return host("reads between their GPUs give wrong data; check the IOMMU and PCIe ACS");
    case Reach::unknown:
      break;
  }
  return host("unknown");
}

}  // namespace

HostPaths::HostPaths(const Page& page, std::vector<int> job_ranks)
    : page_(page), job_ranks_(std::move(job_ranks)) {
  for (int from = 0; from < page.size; ++from) {
    for (int to = 0; to < page.size; ++to) {
      const Direction way = {from, to};
      are_known_ = are_known_ && reach(way) != Reach::unknown;
      if (!is_obstacle(reach(way))) continue;
      obstructed_.add(from);
      obstructed_.add(to);
      if (!obstacle_ && from != to) obstacle_ = way;
    }
  }
}

HostPaths::Direction HostPaths::worse_way(int first, int second) const {
  const auto [low, high] = std::minmax(first, second);
  return std::max({Direction{low, high}, Direction{high, low}},
                  [&](Direction a, Direction b) { return reach(a) < reach(b); });
}

bool HostPaths::is_nvlink(int first, int second) const {
  return reach(worse_way(first, second)) == Reach::nvlink &&
         !page_.members[first].is_in_host_memory && !page_.members[second].is_in_host_memory;
}

PeerPath HostPaths::between(int first, int second) const {
  const Direction worse = worse_way(first, second);
  const int moved = page_.members[first].is_in_host_memory ? first : second;
  if (!obstacle_ || is_obstacle(reach(worse)) || !page_.members[moved].is_in_host_memory) {
    return path_for(reach(worse), page_.members[worse.from]);
  }
  const auto name = [&](int rank) { return job_ranks_.empty() ? rank : job_ranks_[rank]; };
  if (const int culprit = obstructed_.contains(worse.from) ? worse.from : worse.to;
      obstructed_.contains(culprit)) {
    return {PathKind::host_memory, text("rank ", name(culprit), " needs it for another peer")};
  }
  const auto [low, high] = std::minmax(obstacle_->from, obstacle_->to);
  return {PathKind::host_memory, text("ranks ", name(low), " and ", name(high),
                                      " need it, and the driver cannot map it beside GPU memory")};
}

}  // namespace detail
}  // namespace kingpost
