// What a Communicator points to: an executor until it is closed, and the rules for threads.
#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "communicator/failure_guard.hpp"
#include "engine/local/executor.hpp"

namespace kingpost::detail {

class Lobby;
class Suspension;

/// What a layer above keeps with a communicator. It may outlive it.
class Attachment : Immovable {
 public:
  virtual ~Attachment() = default;
  /// The executor is gone afterwards.
  virtual void close() = 0;
};

class CommunicatorState : Immovable {
 public:
  explicit CommunicatorState(std::unique_ptr<Executor> executor);

  /// These outlive `close`.
  const int index;
  const int size;
  const Device device;
  const std::string name;
  const int max_blocks;
  const std::size_t workspace_bytes;
  const std::vector<int> host_of;
  const std::vector<PeerPath> paths;

  /// The `split` calls so far.
  int splits = 0;
  /// From `invite` to `grow`. These two change only during a Use.
  std::shared_ptr<Lobby> lobby;
  std::atomic<bool> is_suspended = false;

  /// The executor, for one thread at a time. Throws Error if it is closed, in use or suspended.
  class Use : Immovable {
   public:
    enum class Suspended : std::uint8_t { refused, allowed };
    explicit Use(CommunicatorState& state, Suspended suspended = Suspended::refused);
    explicit Use(const Communicator& communicator);
    ~Use() { state_.user_.store({}, std::memory_order_release); }

    Executor& operator*() const { return *state_.executor_; }
    Executor* operator->() const { return state_.executor_.get(); }
    /// Null unless it is suspended.
    [[nodiscard]] std::shared_ptr<Suspension> suspension() const { return state_.suspension_; }

    /// Makes it from the executor at its first use.
    template <std::derived_from<Attachment> Kind>
    [[nodiscard]] std::shared_ptr<Kind> attachment() const {
      for (const std::shared_ptr<Attachment>& each : state_.attachments_) {
        if (auto found = std::dynamic_pointer_cast<Kind>(each)) return found;
      }
      return std::static_pointer_cast<Kind>(
          state_.attachments_.emplace_back(std::make_shared<Kind>(**this)));
    }

   private:
    CommunicatorState& state_;
  };

  /// For the functions that any thread may call: `visit(executor)` runs while no thread closes it.
  /// Throws Error if it is closed.
  template <class Visit>
  auto observe(Visit visit) const {
    const std::scoped_lock lock(mutex_);
    if (!executor_) throw_closed();
    return visit(*executor_);
  }

  /// From now on a call that fails holds its stream until `handler` has returned, if there is one.
  /// Then it poisons its outputs, unless it `keeps_outputs`. It does nothing once closed.
  void on_failure(FailureHandler handler, bool keeps_outputs);

  /// During a Use.
  void set_suspension(std::shared_ptr<Suspension> suspension);
  /// Fails the communicator if a kernel has made a call while it is suspended.
  void notice_replay() const;

  /// False once closed.
  [[nodiscard]] bool has_failed() const;
  /// Halts all ranks.
  void fail(const Failure& failure) noexcept;
  void abort() noexcept;
  /// Halts all ranks before a shrink. They are told of a rank that has died, if any has.
  void give_up() noexcept;
  void close() noexcept;

 private:
  void give_up(const Failure& cause) noexcept;
  [[noreturn]] void throw_closed() const;
  [[nodiscard]] std::optional<PendingError> find_error() const;

  const pid_t process_ = getpid();
  std::atomic<std::thread::id> user_;
  mutable std::mutex mutex_;
  std::unique_ptr<Executor> executor_;
  std::vector<std::shared_ptr<Attachment>> attachments_;
  std::shared_ptr<Suspension> suspension_;
  std::unique_ptr<FailureGuard> guard_;
};

/// The library's way into a Communicator.
struct Access {
  static Communicator make(std::unique_ptr<Executor> executor) {
    return Communicator(std::make_unique<CommunicatorState>(std::move(executor)));
  }
  static CommunicatorState& state(const Communicator& communicator) { return communicator.self(); }
  static const std::shared_ptr<const WindowState>& state(const Window& window) {
    return window.state_;
  }
};

}  // namespace kingpost::detail
