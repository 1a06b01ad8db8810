// A thread that serves all control channels of a process, or one stripe of all its data channels.
// It sleeps until one has work.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "base/deadline.hpp"
#include "base/immovable.hpp"
#include "base/system.hpp"

namespace kingpost::detail::net {

class ProgressThread : Immovable {
 public:
  /// When a client must be served again at the latest.
  struct Rest {
    Clock::time_point until;
    /// Or as soon as this can be read, unless it is -1.
    int descriptor = -1;
  };

  class Client {
   public:
    /// It must not block, since the others wait meanwhile.
    virtual Rest serve() = 0;

   protected:
    ~Client() = default;
  };

  explicit ProgressThread(const char* name);
  ~ProgressThread();

  void add(Client& client);
  /// Afterwards it is not being served.
  void remove(Client& client);
  /// Has all clients served now. It takes no lock.
  void wake() const;

 private:
  std::unique_lock<std::mutex> lock_between_rounds();
  void run();

  std::mutex mutex_;
  std::vector<Client*> clients_;
  /// The threads that wait for the lock, which a busy thread would otherwise keep from them.
  std::atomic<int> callers_ = 0;
  std::atomic<bool> stopping_ = false;
  Descriptor wakeup_;
  std::thread thread_;
};

}  // namespace kingpost::detail::net
