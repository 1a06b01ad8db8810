// Making communicators: from a launcher, a store or threads, and from one another.
#include <algorithm>
#include <exception>
#include <numeric>
#include <thread>

#include "bootstrap/backoff.hpp"
#include "bootstrap/survivors.hpp"
#include "communicator/rank.hpp"
#include "text.hpp"

namespace kingpost {
namespace detail {
namespace {

Communicator join(const Invitation& invitation, std::optional<Device> device,
                  const Options& options, const Rigging& rigging = {}) {
  check_membership(invitation.rank, invitation.size, options);
  return Access::make(std::make_unique<Engine>(invitation, device, options, rigging));
}

/// The error of a rank that failed by itself, if there is one. The others only lost that rank.
void rethrow_first_cause(const std::vector<std::exception_ptr>& errors) {
  std::exception_ptr consequence;
  for (const std::exception_ptr& error : errors) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const PeerLost&) {
      consequence = error;
    }
  }
  if (consequence) std::rethrow_exception(consequence);
}

std::vector<Communicator> join_locally(std::span<const Device> devices, const Options& options,
                                       const Rigging& rigging) {
  const int size = static_cast<int>(std::min<std::size_t>(devices.size(), max_ranks + 1));
  check_membership(0, size, options);
  if (std::ranges::any_of(
          devices, [&](Device device) { return device.is_cuda() != devices[0].is_cuda(); })) {
    refuse("device: the list mixes the CPU with GPUs; all ranks must be on the same kind");
  }
  const std::shared_ptr<Courier> courier = make_thread_courier();
  std::vector<std::optional<Communicator>> joined(size);
  std::vector<std::exception_ptr> errors(size);
  std::vector<std::atomic<bool>> failed(size);
  const auto set_up = [&](int rank) {
    try {
      joined[rank] =
          join({courier, "local", rank, size, [&](int peer) { return failed[peer].load(); }},
               devices[rank], options, rigging);
    } catch (...) {
      errors[rank] = std::current_exception();
      failed[rank] = true;
    }
  };
  {
    std::vector<std::jthread> threads;
    for (int rank = 1; rank < size; ++rank) threads.emplace_back(set_up, rank);
    set_up(0);
  }
  rethrow_first_cause(errors);
  std::vector<Communicator> communicators;
  communicators.reserve(size);
  for (auto& communicator : joined) communicators.push_back(std::move(communicator).value());
  return communicators;
}

/// Rank 0 names the job, and says where its socket can be reached.
std::string meet(Store& store, int rank, const Options& options) {
  const std::string key = "kingpost/job";
  if (rank == 0) {
    std::string job = text(socket_scope(), "/", random_token());
    store.set(key, job);
    return job;
  }
  for (Backoff backoff;; backoff.pause()) {
    if (const std::optional<std::string> job = store.get(key)) {
      if (job->starts_with(socket_scope() + "/")) return *job;
      throw Error(
          text("init: rank ", rank, " is not on rank 0's host, or not in its network namespace"),
          {rank});
    }
    if (is_interrupted(options)) throw Error(text("init: rank ", rank, " was interrupted"), {rank});
    if (backoff.waited() > options.timeout) {
      throw PeerTimeout("init: " + describe_timeout({0}, options.timeout.count()), {0});
    }
  }
}

bool leaves_out_live_rank(const Group& group, const std::vector<int>& members) {
  for (int rank = 0; rank < group.size(); ++rank) {
    if (!group.has_left(rank) && !std::ranges::binary_search(members, rank)) return true;
  }
  return false;
}

Options options_for_child(const Group& parent, const std::string& suffix) {
  Options options = parent.options();
  options.name += suffix;
  return options;
}

}  // namespace

std::vector<Communicator> rigged_local(int size, Device device, const Options& options,
                                       const Rigging& rigging) {
  check_membership(0, size, options);
  return join_locally(std::vector<Device>(size, device), options, rigging);
}

}  // namespace detail

Communicator init(std::optional<Device> device, const Options& options) {
  const detail::LaunchedRank launched = detail::read_launcher();
  return detail::join({detail::make_socket_courier(), launched.job, launched.rank, launched.size},
                      device, options);
}

Communicator init(Store& store, int rank, int size, std::optional<Device> device,
                  const Options& options) {
  detail::check_membership(rank, size, options);
  return detail::join(
      {detail::make_socket_courier(), detail::meet(store, rank, options), rank, size}, device,
      options);
}

std::vector<Communicator> local(int size, Device device, const Options& options) {
  return detail::rigged_local(size, device, options, {});
}

std::vector<Communicator> local(std::span<const Device> devices, const Options& options) {
  return detail::join_locally(devices, options, {});
}

std::optional<Communicator> Communicator::split(std::optional<int> color, int key) {
  const detail::Rank::Use engine(self());
  detail::Group& group = engine->group();
  group.throw_if_failed();
  engine->backend().wait_idle();

  struct Choice {
    std::optional<int> color;
    int key;
  };
  const std::vector<Choice> choices = group.all_gather("split", Choice{color, key});
  const int number = ++self().splits;
  if (!color) return std::nullopt;
  std::vector<int> members(size());
  std::iota(members.begin(), members.end(), 0);
  std::erase_if(members, [&](int rank) { return choices[rank].color != color; });
  std::ranges::stable_sort(members, {}, [&](int rank) { return choices[rank].key; });

  Options options = detail::options_for_child(group, detail::text("/split", number, ":", *color));
  // The colours may share a GPU, and then all their blocks must fit on it together.
  options.max_blocks = max_blocks();
  return detail::join(group.invite(members, detail::text("split ", number, " ", *color)), device(),
                      options);
}

Communicator Communicator::shrink(std::span<const int> exclude, bool force) {
  const detail::Rank::Use engine(self());
  detail::Group& group = engine->group();
  for (const int rank : exclude) {
    if (rank < 0 || rank >= size()) {
      detail::refuse("shrink: exclude has ", rank, "; ranks are 0 to ", size() - 1);
    }
    if (rank == this->rank()) {
      detail::refuse("shrink: exclude has this rank, ", rank, "; to leave, close the communicator");
    }
  }
  group.fail(
      {detail::ErrorKind::other,
       {},
       "",
       detail::text("rank ", rank(), " has called shrink; use the communicator that it returns")});
  engine->backend().raise_alarm();
  engine->backend().wait_idle();

  const detail::RankSet excluded = detail::to_set({exclude.begin(), exclude.end()});
  for (;;) {
    const std::vector<int> members = detail::agree_on_survivors(group, excluded, force);
    // A process that was stopped in the direct mode goes on writing when it wakes. A GPU is not
    // stopped with its process, and a kernel that starts late finds the alarm.
    if (!device().is_cuda() && !group.is_local() && detail::leaves_out_live_rank(group, members)) {
      engine->windows().seclude();
    }
    const std::uint64_t attempt = detail::load_acquire(&group.page().members[rank()].attempts);
    try {
      return detail::join(group.invite(members, detail::text("shrink ", attempt)), device(),
                          detail::options_for_child(group, "/shrunk"));
    } catch (const PeerLost&) {
      // Unless a member has gone, another attempt would fail in the same way.
      if (!detail::notices_departure(group, members)) throw;
    } catch (const PeerTimeout&) {  // NOLINT(bugprone-empty-catch): the next attempt leaves it out.
    }
  }
}

}  // namespace kingpost
