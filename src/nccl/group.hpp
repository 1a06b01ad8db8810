// Groups: between ncclGroupStart and the outermost ncclGroupEnd, a thread's calls are kept back.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "nccl/call.hpp"

namespace kingpost::nccl {

/// Set-up or tear-down. It may wait for other ranks, so each communicator's tasks get a thread.
struct Task {
  std::shared_ptr<Comm> comm;
  std::function<void()> run;
  /// Called in the place of `run` if the group is refused, and after it if it throws.
  std::function<void(std::exception_ptr)> on_failure = nullptr;
  /// Whether it comes after the group's calls. Then it also runs if the group is refused.
  bool tears_down = false;
  /// Whether it may go on in the background.
  bool lingers = false;
};

/// Issues a call now, or keeps it for the end of the group.
void submit(Call&& call);
/// The same for tasks, which run side by side. Gives ncclInProgress if any goes on.
ncclResult_t submit(std::vector<Task> tasks);

/// For a catch block: the group that is open, if any, will do nothing and give this error.
void spoil_group() noexcept;

/// The body of an exported function that submits something.
template <class Body>
ncclResult_t groupable(const char* function, Body body) noexcept {
  return guarded(function, [&] {
    try {
      return body();
    } catch (...) {
      spoil_group();
      throw;
    }
  });
}

}  // namespace kingpost::nccl
