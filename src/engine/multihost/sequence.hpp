// A call across hosts whose steps are being issued.
#pragma once

#include <functional>
#include <vector>

#include "engine/multihost/steps.hpp"

namespace kingpost::detail::multihost {

class Sequence {
 public:
  Sequence(const MultiHostGroup& group, Steps& own_steps, LocalExecutor& local,
           const CallHead& call)
      : network(group), steps(own_steps), head(call), local_(local) {}

  const MultiHostGroup& network;
  Steps& steps;
  /// The call's, with the stream for its steps.
  const CallHead head;

  /// This host's ranks, for a call that comes after the steps so far.
  [[nodiscard]] LocalExecutor& local() const {
    steps.flush();
    return local_;
  }

  /// A collective among all ranks. Its steps follow from its declaration.
  void run(const Request& request);
  void run(const std::vector<PeerMessage>& messages);
  /// One among this host's.
  void on_host(Request request) const;
  void on_host(Request request, const AllToAllCounts& counts) const {
    request.counts = &counts;
    on_host(request);
  }
  void copy(void* to, const void* from, std::size_t bytes) const;

  /// One that may move any of the call's buffers.
  [[nodiscard]] NetworkOp op(std::function<Task(OpContext&)> work) const;
  /// The same, with greetings if it is the call's first.
  NetworkOp greeting_op(std::function<Task(OpContext&)> work);
  /// Starts and finishes it.
  void run_op(NetworkOp op) const;

 private:
  LocalExecutor& local_;
  bool has_greeted_ = false;
};

/// Whether only the device knows the counts, or the receivers learn them.
bool has_device_counts(const Request& request);

}  // namespace kingpost::detail::multihost
