// The hosts' side of a communicator. Through it the ranks exchange set-up data, watch each other,
// and agree on why the communicator failed and who goes on. A HostGroup does that in shared memory,
// and a MultiHostGroup over the network.
#pragma once

#include <atomic>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "base/deadline.hpp"
#include "base/immovable.hpp"
#include "job/failure.hpp"
#include "net/key.hpp"

namespace kingpost::detail {

/// What one attempt at shrinking settled on.
struct Election {
  /// Ascending.
  std::vector<int> members;
  std::uint64_t attempt;
};

class Membership : Immovable {
 public:
  virtual ~Membership() = default;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return hosts_.ranks(); }
  /// As at set-up. `timeout` has the one that holds now.
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] Seconds timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(Seconds timeout) { timeout_.store(timeout, std::memory_order_relaxed); }
  [[nodiscard]] const HostMap& hosts() const { return hosts_; }
  [[nodiscard]] bool spans_hosts() const { return hosts_.hosts() > 1; }
  [[nodiscard]] int host() const { return hosts_.host_of(rank_); }
  [[nodiscard]] bool is_neighbour(int rank) const { return hosts_.host_of(rank) == host(); }
  /// The ranks of this host, this one among them.
  [[nodiscard]] const std::vector<int>& neighbours() const { return hosts_.members(host()); }
  /// Only these ranks know it.
  [[nodiscard]] virtual net::Key secret() const = 0;

  // Collective. `step` names the public function, for errors and to catch ranks in different ones.
  // A rank that is late, lost or in another step fails the communicator.

  virtual std::vector<std::string> gather(const char* step, const std::string& part) = 0;
  template <class T>
  std::vector<T> all_gather(const char* step, const T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> values;
    for (std::string part : gather(step, {reinterpret_cast<const char*>(&value), sizeof value})) {
      part.resize(sizeof value);
      std::memcpy(&values.emplace_back(), part.data(), sizeof value);
    }
    return values;
  }
  void barrier(const char* step) { gather(step, ""); }
  /// Not collective. Whether a rank is known to wait in a `gather` that this one has yet to call.
  [[nodiscard]] virtual bool is_ahead(int rank) const = 0;

  // These three leave the communicator usable when they throw.

  /// Throws CallMismatch unless all ranks pass the same value.
  void require_same(const char* step, const char* argument, const std::string& value);
  /// Runs `action` and, if it threw on any rank, throws an Error that says so on all.
  void all_or_none(const char* step, const std::function<void()>& action);
  /// Runs a step that is all or none on each host, and makes it so on all.
  void on_every_host(const char* step, const std::function<void()>& action);

  /// For a communicator that has failed: makes this rank's next attempt at shrinking. Throws if
  /// this rank is not among the members, or if they are too few. `exclude` ascends.
  virtual Election elect_survivors(const std::vector<int>& exclude, bool force) = 0;

  // Any thread may call the rest.

  [[nodiscard]] virtual bool has_failed() = 0;
  /// Halts all ranks. The first failure is the one that they report.
  virtual void fail(const Failure& failure) = 0;
  /// The same, and this rank's calls have been halted when it returns.
  virtual void abort(const Failure& failure) { fail(failure); }
  /// These two are for a communicator that has failed. The first never calls CUDA.
  [[nodiscard]] virtual Failure failure() = 0;
  [[noreturn]] virtual void throw_failure() { throw_error(failure()); }
  void throw_if_failed() {
    if (has_failed()) throw_failure();
  }
  /// Also throws if a rank has died. That halts nothing: a last call that the dead rank completed
  /// may still be running.
  void check();
  /// Aborts. If a rank has died, that is the likely reason, and is reported instead of `cause`.
  void give_up(const Failure& cause) { abort(find_deaths().value_or(cause)); }
  /// Fails the communicator if the user wants the wait to end.
  void heed_interrupt(const char* step = "");

  /// What has become of a rank that has died, closed or become unreachable.
  [[nodiscard]] virtual std::optional<Failure> find_departure(int rank) const = 0;
  /// The same for any that left without closing.
  [[nodiscard]] virtual std::optional<Failure> find_deaths() const = 0;
  /// The ranks that this one was waiting for when the communicator failed.
  [[nodiscard]] virtual std::vector<int> awaited() const = 0;
  /// Tells the others whether a thread of this rank waits for a one-sided signal.
  virtual void count_signal_wait(int change) = 0;
  [[nodiscard]] virtual bool awaits_signal(int rank) const = 0;
  /// Tells the others that this rank has closed. It may be repeated.
  virtual void leave() = 0;

  /// With the ranks that the user knows.
  [[nodiscard]] Failure in_job(Failure failure) const;
  [[nodiscard]] std::string describe(const Failure& failure) const;
  [[noreturn]] void throw_error(const Failure& failure) const;

 protected:
  /// `job_ranks` are for one host's share of a job. Errors name those.
  Membership(int rank, HostMap hosts, Options options, std::vector<int> job_ranks = {})
      : rank_(rank),
        hosts_(std::move(hosts)),
        options_(std::move(options)),
        timeout_(options_.timeout),
        job_ranks_(std::move(job_ranks)) {}

 private:
  int rank_;
  HostMap hosts_;
  Options options_;
  std::atomic<Seconds> timeout_;
  std::vector<int> job_ranks_;
};

inline bool is_interrupted(const Options& options) {
  return options.interrupted && options.interrupted();
}

/// Why a rank's wait for `awaited` must end now, if it must: the user has interrupted it, or its
/// time has run out.
std::optional<Failure> reason_to_stop(const Options& options, int rank, const Deadline& deadline,
                                      const char* step, const std::vector<int>& awaited,
                                      const char* failed_to = "arrive");

/// Throws std::invalid_argument unless it is above 0.
void check_timeout(Seconds timeout);
/// Throws std::invalid_argument for a rank, size or option that cannot be right.
void check_membership(int rank, int size, const Options& options, int size_limit = max_ranks);

}  // namespace kingpost::detail
