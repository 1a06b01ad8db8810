// A collective, a send or a receive whose arguments have been checked.
#pragma once

#include <memory>
#include <optional>

#include "nccl/comm.hpp"

namespace kingpost::nccl {

struct Call {
  std::shared_ptr<Comm> comm;
  Operation operation = Operation::barrier;
  /// Each is empty if this rank does not use it.
  ConstArray x = {};
  Array out = {};
  /// The root or the peer.
  int other_rank = 0;
  Op op = Op::sum;
  /// For a pre-multiplied sum.
  std::optional<Scalar> factor = std::nullopt;
  Stream stream = nullptr;

  [[nodiscard]] bool is_message() const {
    return operation == Operation::send || operation == Operation::recv;
  }
};

/// Throws what `issue` would for the call's stream and memory.
void check_memory(const Call& call);

/// Runs a call on the CPU, or puts it on `stream`. Its peer must not be this rank.
void issue(const Call& call, Stream stream);

}  // namespace kingpost::nccl
