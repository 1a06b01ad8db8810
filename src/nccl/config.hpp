// What a program's ncclConfig_t and environment ask of a communicator.
#pragma once

#include <optional>

#include "kingpost/init.hpp"
#include "nccl/api.hpp"

namespace kingpost::nccl {

struct Config {
  bool blocking = true;
  /// An upper bound, unlike Options::max_blocks, which may also raise the default.
  std::optional<int> block_limit;
  /// Empty unless the program gave one.
  std::string name;
  Seconds timeout = Options().timeout;

  /// Without `given`, only the environment changes `inherited`. Throws std::invalid_argument.
  static Config read(const ncclConfig_t* given, Config inherited);
};

/// Whether NCCL_DEBUG is set.
bool wants_log() noexcept;

}  // namespace kingpost::nccl
