#include "support/rank.hpp"

#include <utility>
#include <vector>

#include "support/environment.hpp"

namespace kingpost::test {
namespace {

std::optional<std::string> memory_setting(const Backend& backend) {
  return backend.host_memory ? std::optional<std::string>("host") : std::nullopt;
}

/// Threads get their engines before any of them runs.
void launch_with_engines(const Backend& backend, int ranks, Seconds timeout,
                         const std::function<void(const Seat&, Engine&)>& body) {
  std::vector<Engine*> engines;
  for (int rank = 0; rank < ranks && !backend.processes; ++rank) {
    engines.push_back(&engine_for(backend.device(rank), rank));
  }
  launch(backend, ranks, std::max(timeout, usual_timeout) * 3, [&](const Seat& seat) {
    seat.note("set-up");
    Engine& engine =
        backend.processes ? engine_for(seat.device(), seat.index()) : *engines[seat.index()];
    engine.attach();
    // Processes start at their own pace, which must not count against a short timeout.
    seat.meet();
    body(seat, engine);
  });
}

std::vector<Communicator> join_threads(const Backend& backend, const Job& job) {
  if (job.hooks) {
    return detail::local_with_hooks(job.ranks, backend.device(0), job.options, *job.hooks);
  }
  if (!backend.spread) return local(job.ranks, backend.device(0), job.options);
  std::vector<Device> devices;
  devices.reserve(job.ranks);
  for (int rank = 0; rank < job.ranks; ++rank) devices.push_back(backend.device(rank));
  return local(devices, job.options);
}

}  // namespace

Rank::Rank(const Seat& seat, Engine& engine, Communicator communicator)
    : Seat(seat),
      engine_(engine),
      communicator_(std::move(communicator)),
      ordinary_(engine, engine.arena()) {}

Arena& Rank::memory(Place place) {
  return place == Place::ordinary ? ordinary_ : in_window_.value();
}

CallOptions Rank::on_stream(Lane lane) const { return {.stream = engine_.stream(lane)}; }

void Rank::open_window(std::size_t bytes) {
  note(text("window of ", bytes, " bytes"));
  window_ = communicator_.window(bytes);
  in_window_.emplace(engine_, window_->span<std::byte>(bytes));
}

void Rank::force(const std::string& plan) {
  set_plan(plan);
  detail::force_plan(communicator_, plan);
}

void Rank::finish() {
  engine_.wait();
  communicator_.synchronize();
}

std::function<void()> Rank::capture(const std::function<void()>& work) {
  note("capture");
  engine_.wait();
  meet();
  std::function<void()> replay = engine_.capture(work);
  meet();
  return replay;
}

void Rank::die() {
  if (!backend().processes) communicator_.close();
  Seat::die();
}

void run(const Backend& backend, const Job& job, const std::function<void(Rank&)>& body) {
  if (testing::Test::HasFailure()) return;
  const ScopedVariable memory("KINGPOST_MEMORY", memory_setting(backend));
  Job settled = job;
  if (!settled.options.max_blocks) settled.options.max_blocks = backend.max_blocks;
  std::vector<Communicator> joined;
  const ScopedVariable proxy("KINGPOST_PROXY", backend.processes ? "0" : "1");
  // The CPU's threads stand in for GPUs in this too.
  std::optional<ScopedVariable> stripes;
  if (!backend.gpu && !backend.processes && std::getenv("KINGPOST_TCP_THREADS") == nullptr) {
    stripes.emplace("KINGPOST_TCP_THREADS", "1");
  }
  if (!backend.processes && !backend.spans_hosts) joined = join_threads(backend, settled);

  const auto play = [&](const Seat& seat, Engine& engine) {
    Options options = settled.options;
    options.host = job.hosts.empty() ? backend.host(seat.index(), seat.size())
                                     : job.hosts.substr(seat.index(), 1);
    Rank rank(seat, engine,
              backend.processes ? init(seat.device(), options)
              : backend.spans_hosts
                  ? init(seat.store(), seat.index(), seat.size(), seat.device(), options)
                  : std::move(joined[seat.index()]));
    const bool ended = seat.attempt([&] {
      body(rank);
      engine.wait();
      seat.leave_together();
    });
    if (!ended) rank.comm().abort();
  };
  launch_with_engines(backend, job.ranks, job.options.timeout, play);
}

void run(const Backend& backend, int ranks, const std::function<void(Rank&)>& body) {
  run(backend, Job{.ranks = ranks}, body);
}

void run_unjoined(const Backend& backend, int ranks,
                  const std::function<void(const Seat&, Engine&)>& body) {
  const ScopedVariable memory("KINGPOST_MEMORY", memory_setting(backend));
  launch_with_engines(backend, ranks, usual_timeout, body);
}

}  // namespace kingpost::test
