// What plans depend on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/text.hpp"

namespace kingpost::detail {

/// How bytes get from one rank to another.
enum class Topology : std::uint8_t { cpu, shared_gpu, peer_gpus, host_memory };

/// With the topology, this selects the tuning table.
struct GpuModel {
  /// Whether NVLink joins every two of the GPUs.
  bool nvlink = false;
  /// The lowest major compute capability.
  int generation = 0;
  FixedText<96> name = {};
};

// See table.hpp.
struct Table;

/// All ranks get the same.
struct Machine {
  Topology topology = Topology::cpu;
  /// The blocks a rank may have, so that all ranks' blocks are resident together.
  int block_capacity = 0;
  /// The teams that a block can be split into.
  int teams = 1;
  /// Regions and local memory come in multiples of this.
  std::size_t granule_bytes = 0;
  GpuModel gpus = {};
  /// The executor chooses and owns it.
  const Table* table = nullptr;
  /// The most blocks that a rank gets unless it asks for a number.
  int default_block_capacity = block_capacity;

  /// Only there can data be packed.
  [[nodiscard]] bool has_pcie_links() const {
    return topology == Topology::host_memory || (topology == Topology::peer_gpus && !gpus.nvlink);
  }
};

}  // namespace kingpost::detail
