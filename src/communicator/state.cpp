#include "communicator/state.hpp"

#include <new>
#include <tuple>

#include "base/text.hpp"
#include "engine/local/suspension.hpp"
#include "job/host/paths.hpp"

namespace kingpost::detail {
namespace {

std::vector<PeerPath> paths_of(Executor& executor) {
  const std::vector<int>& neighbours = executor.members().neighbours();
  const HostGroup& host = executor.local().members();
  const HostPaths on_host(host.page(), neighbours);
  std::vector<PeerPath> paths(executor.members().size(),
                              {PathKind::network, "they are on different hosts"});
  for (int peer = 0; peer < host.size(); ++peer) {
    paths[neighbours[peer]] = on_host.between(host.rank(), peer);
  }
  return paths;
}

Failure replay_failure(int rank) {
  return Failure::of_rank(Cause::other, rank, {},
                          "a graph or kernel made a call while the communicator was suspended");
}

}  // namespace

CommunicatorState::CommunicatorState(std::unique_ptr<Executor> executor)
    : index(executor->members().rank()),
      size(executor->members().size()),
      device(executor->local().device()),
      name(executor->members().options().name),
      max_blocks(executor->max_blocks()),
      workspace_bytes(executor->workspace_bytes()),
      host_of(executor->members().hosts().by_rank()),
      paths(paths_of(*executor)),
      executor_(std::move(executor)) {}

CommunicatorState::Use::Use(CommunicatorState& state, Suspended suspended) : state_(state) {
  std::thread::id nobody;
  if (!state.user_.compare_exchange_strong(nobody, std::this_thread::get_id(),
                                           std::memory_order_acquire)) {
    throw Error(text("communicator \"", state.name,
                     "\" is already in a call; use it from one thread at a time"));
  }
  if (!state.executor_) {
    state.user_.store({}, std::memory_order_release);
    state.throw_closed();
  }
  if (state.is_suspended && suspended == Suspended::refused) {
    state.user_.store({}, std::memory_order_release);
    state.observe([](Executor& executor) { executor.members().throw_if_failed(); });
    throw Error(text("communicator \"", state.name, "\" is suspended; call resume first"));
  }
}

CommunicatorState::Use::Use(const Communicator& communicator) : Use(Access::state(communicator)) {}

void CommunicatorState::throw_closed() const {
  throw Error(text("communicator \"", name, "\" is closed"));
}

std::optional<PendingError> CommunicatorState::find_error() const {
  Membership& members = executor_->members();
  // Only a call that failed asks. To look at the alarm would take CUDA, which may be held up by it.
  const bool has_failed = members.has_failed();
  if (!has_failed && !is_suspended) return std::nullopt;
  const Failure failure = has_failed ? members.failure() : replay_failure(index);
  PendingError error = {failure.kind, members.describe(failure), failure.ranks};
  // A framework aborts at a timeout of its own, and then the user wants to know who was late.
  if (const std::vector<int> awaited = members.awaited();
      failure.kind == ErrorKind::other && !awaited.empty()) {
    error.message += text("; rank ", index, " was waiting for ", rank_list(awaited));
  }
  return error;
}

void CommunicatorState::on_failure(FailureHandler handler, bool keeps_outputs) {
  const std::scoped_lock lock(mutex_);
  if (!executor_) return;
  FailureControl& control = executor_->local().members().failure_control();
  store_release(&control.keeps_outputs, keeps_outputs ? 1 : 0);
  if (!guard_ && handler)
    guard_ = std::make_unique<FailureGuard>(control.hold, [this] { return find_error(); });
  if (guard_) guard_->set_handler(std::move(handler));
}

void CommunicatorState::set_suspension(std::shared_ptr<Suspension> suspension) {
  const std::scoped_lock lock(mutex_);
  is_suspended = suspension != nullptr;
  suspension_ = std::move(suspension);
}

void CommunicatorState::notice_replay() const {
  if (!is_suspended) return;
  const std::scoped_lock lock(mutex_);
  if (!suspension_ || executor_->members().has_failed()) return;
  if (executor_->local().members().failure_control().hold.is_held() || suspension_->was_disturbed())
    executor_->members().abort(replay_failure(index));
}

bool CommunicatorState::has_failed() const {
  const std::scoped_lock lock(mutex_);
  return executor_ && executor_->members().has_failed();
}

void CommunicatorState::fail(const Failure& failure) noexcept {
  const std::scoped_lock lock(mutex_);
  if (executor_) executor_->members().abort(failure);
}

void CommunicatorState::abort() noexcept { give_up(Failure::of_rank(Cause::aborted, index)); }

void CommunicatorState::give_up() noexcept { give_up({.cause = Cause::shrunk, .witness = index}); }

void CommunicatorState::give_up(const Failure& cause) noexcept {
  const std::scoped_lock lock(mutex_);
  if (executor_) executor_->members().give_up(cause);
}

void CommunicatorState::close() noexcept {
  if (getpid() != process_) {
    // A forked child has none of the threads, and must not speak for its parent.
    std::ignore = executor_.release();
    std::ignore = guard_.release();
    std::ignore = new (std::nothrow)
        std::tuple(std::move(attachments_), std::move(lobby), std::move(suspension_));
    return;
  }
  const std::thread::id self = std::this_thread::get_id();
  Backoff backoff;
  for (std::thread::id user; !user_.compare_exchange_strong(user, self, std::memory_order_acquire);
       user = {}) {
    // A call is under way: on another thread, or on this one, below a signal handler.
    abort();
    if (user == self) return;
    backoff.pause();
  }
  if (executor_) {
    try {
      executor_->wait_idle();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken device runs nothing.
    }
    // The guard's handler may wait for a thread that is in one of the functions that take the lock.
    std::unique_lock lock(mutex_);
    std::unique_ptr<FailureGuard> guard = std::move(guard_);
    lock.unlock();
    guard.reset();
    for (const std::shared_ptr<Attachment>& attachment : attachments_) attachment->close();
    attachments_.clear();
    lobby.reset();
    lock.lock();
    guard_.reset();
    // It is freed with the rest of the memory.
    if (suspension_) executor_->local().members().segment().keep(std::move(suspension_));
    executor_.reset();
  }
  user_.store({}, std::memory_order_release);
}

}  // namespace kingpost::detail
