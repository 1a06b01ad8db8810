// The command line.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kingpost/kingpost.hpp"
#include "placement.hpp"
#include "program.hpp"
#include "workload.hpp"

namespace kingpost::bench {

enum class Buffers : std::uint8_t { ordinary, window };

const char* name_of(Buffers buffers);

struct Settings {
  bool describe = false;

  /// "kingpost", "nccl" or "bare".
  std::string library;
  std::string nccl_path;
  /// "default" or "tuned".
  std::string nccl_settings;

  Placement placement;
  bool processes = false;
  /// Whether each process counts as a host, and so talks to the others over loopback.
  bool tcp = false;
  /// Or how many hosts they count as. Each has a run of neighbouring ranks.
  std::optional<int> hosts;
  std::vector<int> ranks = {2, 4, 8};

  std::vector<Collective> collectives;
  std::vector<std::size_t> sizes;
  std::vector<Buffers> buffers;
  std::vector<std::string> variants;
  DataType type = DataType::bfloat16;
  Op op = Op::sum;
  Order order = Order::rank;
  std::size_t offset_count = 0;
  /// Where variable counts lie: "host" or "device".
  std::string counts;
  double skew_percent = 0;

  std::optional<int> max_blocks;
  std::optional<int> calls;
  int repeats = 0;
  bool cold = false;
  /// Whether a GPU's calls are issued one by one, and not replayed as a graph.
  bool eager = false;
  /// How long the last rank dawdles before each call.
  double late_us = 0;
  Seconds timeout{};

  [[nodiscard]] bool on_gpu() const { return placement.device.is_cuda(); }
  [[nodiscard]] int host_of(int rank, int size) const {
    return tcp ? rank : rank * hosts.value_or(1) / size;
  }
};

/// Fills in the defaults. Throws std::invalid_argument for flags that are bad, alone or together.
Settings parse_settings(Arguments arguments);

}  // namespace kingpost::bench
