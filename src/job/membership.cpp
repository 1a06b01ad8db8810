#include "job/membership.hpp"

#include "base/text.hpp"
#include "job/blame.hpp"

namespace kingpost::detail {

void Membership::require_same(const char* step, const char* argument, const std::string& value) {
  std::map<int, std::string> by_rank;
  for (std::string& each : gather(step, value)) by_rank.emplace(by_rank.size(), std::move(each));
  if (std::optional<Failure> failure = blame_values(argument, by_rank)) {
    failure->site = step;
    throw_error(*failure);
  }
}

void Membership::all_or_none(const char* step, const std::function<void()>& action) {
  std::string problem;
  try {
    action();
  } catch (const std::exception& error) {
    problem = error.what();
  }
  const std::vector<std::string> problems = gather(step, problem);
  std::optional<Failure> failure;
  for (int rank = 0; rank < size(); ++rank) {
    if (problems[rank].empty()) continue;
    if (failure) {
      failure->ranks.push_back(rank);
    } else {
      failure = Failure::of_rank(Cause::threw, rank, step, problems[rank]);
    }
  }
  if (failure) throw_error(*failure);
}

void Membership::on_every_host(const char* step, const std::function<void()>& action) {
  throw_if_failed();
  if (!spans_hosts()) return action();
  Failure problem;
  try {
    action();
  } catch (const Error& error) {
    throw_if_failed();
    problem = {.cause = Cause::other,
               .ranks = error.ranks(),
               .detail = text("on host \"", hosts_.name(host()), "\", ", error.what())};
  }
  for (const std::string& part : gather(step, encode(problem))) {
    const Failure theirs = decode<Failure>(part, size()).value_or(Failure());
    if (theirs.cause != Cause::none) detail::throw_error(theirs);
  }
}

void Membership::check() {
  throw_if_failed();
  if (const std::optional<Failure> deaths = find_deaths()) throw_error(*deaths);
}

void Membership::heed_interrupt(const char* step) {
  if (!is_interrupted(options_)) return;
  fail(find_deaths().value_or(Failure::of_rank(Cause::interrupted, rank_, step)));
}

Failure Membership::in_job(Failure failure) const {
  failure.renumber(job_ranks_);
  return failure;
}

std::string Membership::describe(const Failure& failure) const {
  return detail::describe(options_.name, in_job(failure), hosts_);
}

void Membership::throw_error(const Failure& failure) const {
  detail::throw_error(failure.kind, describe(failure), in_job(failure).ranks);
}

std::optional<Failure> reason_to_stop(const Options& options, int rank, const Deadline& deadline,
                                      const char* step, const std::vector<int>& awaited,
                                      const char* failed_to) {
  if (is_interrupted(options)) return Failure::of_rank(Cause::interrupted, rank, step);
  if (deadline.has_passed()) return Failure::late(awaited, step, deadline.limit(), failed_to);
  return std::nullopt;
}

void check_timeout(Seconds timeout) {
  if (!(timeout.count() > 0)) refuse("timeout: it must be above 0 seconds, not ", timeout.count());
}

void check_membership(int rank, int size, const Options& options, int size_limit) {
  if (size < 1 || size > size_limit) {
    refuse("size: a communicator has 1 to ", max_ranks, " ranks on a host and up to ",
           max_job_ranks, " in all, not ", size);
  }
  if (rank < 0 || rank >= size) refuse("rank: ", rank, " is not from 0 to ", size - 1);
  check_timeout(options.timeout);
  if (options.max_blocks && *options.max_blocks < 1) {
    refuse("max_blocks: it must be at least 1, not ", *options.max_blocks);
  }
}

}  // namespace kingpost::detail
