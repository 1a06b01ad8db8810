#include "tuning/pcie.hpp"

#include <algorithm>
#include <cctype>
#include <vector>

namespace kingpost::detail {
namespace {

/// The root complex, its port, the ports of any switches, and the device. Empty if it is unknown.
std::vector<std::string> way_to(std::string bus_id, const std::filesystem::path& devices) {
  std::ranges::transform(bus_id, bus_id.begin(), [](unsigned char c) { return std::tolower(c); });
  std::error_code missing;
  std::vector<std::string> way;
  for (const std::filesystem::path& part : std::filesystem::canonical(devices / bus_id, missing)) {
    if (part.string().starts_with("pci") && part.string().find(':') != std::string::npos)
      way.clear();
    way.push_back(part);
  }
  return way;
}

}  // namespace

std::optional<PcieRoute> find_pcie_route(const std::string& first, const std::string& second,
                                         const std::filesystem::path& devices) {
  const std::vector<std::string> one = way_to(first, devices);
  const std::vector<std::string> other = way_to(second, devices);
  if (one.empty() || other.empty()) return std::nullopt;
  const auto shared = std::ranges::mismatch(one, other).in1 - one.begin();
  return shared == 0   ? PcieRoute::between_roots
         : shared == 1 ? PcieRoute::through_root
                       : PcieRoute::through_switch;
}

}  // namespace kingpost::detail
