#include "communicator/rank.hpp"

#include <tuple>

#include "bootstrap/backoff.hpp"
#include "text.hpp"

namespace kingpost::detail {

Rank::Rank(std::unique_ptr<Engine> engine)
    : index(engine->group().rank()),
      size(engine->group().size()),
      device(engine->device()),
      name(engine->group().options().name),
      max_blocks(engine->workspace().max_blocks),
      workspace_bytes(engine->workspace_bytes()),
      engine_(std::move(engine)) {}

Rank::Use::Use(Rank& rank) : rank_(rank) {
  std::thread::id nobody;
  if (!rank.user_.compare_exchange_strong(nobody, std::this_thread::get_id(),
                                          std::memory_order_acquire)) {
    throw Error(text("communicator \"", rank.name,
                     "\" is already in a call; use it from one thread at a time"));
  }
  if (!rank.engine_) {
    rank.user_.store({}, std::memory_order_release);
    rank.throw_closed();
  }
}

void Rank::throw_closed() const { throw Error(text("communicator \"", name, "\" is closed")); }

void Rank::abort() noexcept {
  const std::scoped_lock lock(mutex_);
  if (!engine_) return;
  engine_->group().fail({ErrorKind::other, {index}, "", text("rank ", index, " aborted it")});
  engine_->backend().raise_alarm();
}

void Rank::close() noexcept {
  if (getpid() != process_) {
    // A forked child has none of the threads, and must not speak for its parent.
    std::ignore = engine_.release();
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
  if (engine_) {
    try {
      engine_->backend().wait_idle();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken device runs nothing.
    }
    const std::scoped_lock lock(mutex_);
    engine_.reset();
  }
  user_.store({}, std::memory_order_release);
}

}  // namespace kingpost::detail
