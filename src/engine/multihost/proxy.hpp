// The thread that runs the ops which kernels post.
#pragma once

#include <mutex>
#include <unordered_map>

#include "base/immovable.hpp"
#include "engine/multihost/runner.hpp"
#include "engine/proxy_thread.hpp"

namespace kingpost::detail::multihost {

class Proxy : Immovable {
 public:
  /// Kernels that come after it has been destroyed fail.
  Proxy(MultiHostGroup& network, Runner& runner, PinnedPool pool, bool packs);

  /// Returns the number for a kernel to post. A captured op is kept, since a graph may post it
  /// at any time.
  std::uint64_t enrol(std::shared_ptr<const NetworkOp> op, bool captured);
  /// Without the device's part.
  [[nodiscard]] ProxyHandle handle() const;

 private:
  struct Enrolled {
    std::shared_ptr<const NetworkOp> op;
    bool captured;
  };

  ProxyThread::Outcome poll(bool is_stopping);
  /// Lets go of every buffer for good.
  void finish();
  /// Takes the next post, if it is there.
  bool admit();
  std::shared_ptr<const NetworkOp> take(std::uint64_t number);
  /// Fails the communicator if a kernel has given cause.
  void heed_kernels();

  MultiHostGroup& network_;
  Runner& runner_;
  PinnedPool pool_;
  bool packs_;
  ProxySlots& shared_;
  std::uint64_t next_ticket_ = 0;
  Clock::time_point last_heartbeat_;

  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Enrolled> ops_;
  std::uint64_t last_number_ = 0;
  std::atomic<bool> has_ops_ = false;
  std::optional<ProxyThread> thread_;
};

}  // namespace kingpost::detail::multihost
