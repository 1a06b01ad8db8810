// Doing several things of which any may fail.
#pragma once

#include <exception>
#include <functional>
#include <span>
#include <thread>
#include <vector>

#include "kingpost/error.hpp"

namespace kingpost::nccl {

/// Lets work go on after a failure, because other ranks wait for it.
class FirstFailure {
 public:
  template <class Work>
  void attempt(Work work) noexcept {
    try {
      work();
    } catch (const PeerLost&) {
      if (!consequence_) consequence_ = std::current_exception();
    } catch (...) {
      if (!cause_) cause_ = std::current_exception();
    }
  }

  /// A rank's own error comes before that of a rank which only lost it.
  void rethrow() const {
    if (cause_ || consequence_) std::rethrow_exception(cause_ ? cause_ : consequence_);
  }

 private:
  std::exception_ptr cause_;
  std::exception_ptr consequence_;
};

/// Gives each job a thread, the first the caller's, and waits for all before it throws.
inline void run_side_by_side(std::span<const std::function<void()>> jobs) {
  if (jobs.empty()) return;
  std::vector<FirstFailure> failures(jobs.size());
  {
    std::vector<std::jthread> threads;
    for (std::size_t i = 1; i < jobs.size(); ++i) {
      threads.emplace_back([&, i] { failures[i].attempt(std::cref(jobs[i])); });
    }
    failures[0].attempt(std::cref(jobs[0]));
  }
  FirstFailure first;
  for (const FirstFailure& failure : failures) first.attempt([&] { failure.rethrow(); });
  first.rethrow();
}

}  // namespace kingpost::nccl
