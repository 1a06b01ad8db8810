// What a Communicator points to: an Engine until it is closed, and the rules for threads.
#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "communicator/engine.hpp"

namespace kingpost::detail {

class Rank {
 public:
  explicit Rank(std::unique_ptr<Engine> engine);

  /// These outlive `close`.
  const int index;
  const int size;
  const Device device;
  const std::string name;
  const int max_blocks;
  const std::size_t workspace_bytes;

  /// The `split` calls so far.
  int splits = 0;

  /// The engine, for one thread at a time. Throws Error if it is closed or in use.
  class Use {
   public:
    explicit Use(Rank& rank);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    Use(Use&&) = delete;
    Use& operator=(Use&&) = delete;
    ~Use() { rank_.user_.store({}, std::memory_order_release); }

    Engine& operator*() const { return *rank_.engine_; }
    Engine* operator->() const { return rank_.engine_.get(); }

   private:
    Rank& rank_;
  };

  /// For the functions that any thread may call: `visit(engine)` runs while no thread closes it.
  /// Throws Error if it is closed.
  template <class Visit>
  auto observe(Visit visit) const {
    const std::scoped_lock lock(mutex_);
    if (!engine_) throw_closed();
    return visit(*engine_);
  }

  void abort() noexcept;
  void close() noexcept;

 private:
  [[noreturn]] void throw_closed() const;

  const pid_t process_ = getpid();
  std::atomic<std::thread::id> user_;
  mutable std::mutex mutex_;
  std::unique_ptr<Engine> engine_;
};

/// The library's way into a Communicator.
struct Access {
  static Communicator make(std::unique_ptr<Engine> engine) {
    return Communicator(std::make_unique<Rank>(std::move(engine)));
  }
  static Rank& rank(const Communicator& communicator) { return communicator.self(); }
};

}  // namespace kingpost::detail
