// Where two devices' ways through the PCIe tree meet, as Linux shows it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace kingpost::detail {

enum class PcieRoute : std::uint8_t { through_switch, through_root, between_roots };

/// For two bus ids as CUDA spells them. Nothing if `devices` lacks either.
std::optional<PcieRoute> find_pcie_route(
    const std::string& first, const std::string& second,
    const std::filesystem::path& devices = "/sys/bus/pci/devices");

}  // namespace kingpost::detail
