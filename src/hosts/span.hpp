// Everything that an open communicator holds if its ranks are on several hosts: a communicator of
// this host's ranks, the network, and the steps that calls are made of.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "hosts/cost_model.hpp"
#include "hosts/steps.hpp"
#include "kingpost/communicator.hpp"

namespace kingpost::detail {
class Gateway;
}

namespace kingpost::detail::hosts {

class Span;

/// A call whose steps are being issued.
class Sequence {
 public:
  Sequence(Span& span, Operation called, const CallOptions& on_host);

  const Network& network;
  Steps& steps;
  /// This host's ranks.
  Communicator& local;
  /// For calls on `local`.
  const CallOptions options;
  const Operation operation;
  /// What KINGPOST_EXCHANGE says.
  const ExchangePlan forced;

  [[nodiscard]] Errand errand(std::function<Task(Job&)> work) const {
    return {operation, std::move(work)};
  }
  /// The same, with greetings if it is the call's first.
  Errand greeting_errand(std::function<Task(Job&)> work);
  /// Starts and finishes such an errand.
  void run(std::function<Task(Job&)> work);
  void copy(void* to, const void* from, std::size_t bytes) const;

 private:
  bool has_greeted_ = false;
};

class Span {
 public:
  /// Collective among this host's ranks.
  Span(Communicator on_host, Roster roster, const HostSettings& settings,
       std::unique_ptr<net::Worker> wire_worker, std::unique_ptr<net::Worker> mesh_worker);
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  Span(Span&&) = delete;
  Span& operator=(Span&&) = delete;
  ~Span();

  [[nodiscard]] Communicator& local() { return local_; }
  [[nodiscard]] Engine& engine() const { return engine_; }
  [[nodiscard]] Network& network() { return network_; }
  [[nodiscard]] Steps& steps() const { return *steps_; }
  [[nodiscard]] const std::shared_ptr<Gateway>& gateway() const { return gateway_; }
  [[nodiscard]] const CallLog& log() const { return log_; }
  [[nodiscard]] int max_blocks() const { return max_blocks_; }
  [[nodiscard]] std::size_t workspace_bytes() const;

  using Body = std::function<void(Sequence&)>;
  /// Logs a collective, and runs or queues the steps that `body` issues. If the communicator has
  /// failed, it poisons the outputs and throws instead.
  void collective(net::Terms terms, std::span<const NamedBuffer> buffers,
                  const CallOptions& options, const Body& body);
  /// The same for any call. `lanes` are those of a StreamOrder.
  void issue(const CallRecord& record, std::span<const NamedBuffer> buffers,
             std::span<const int> lanes, const CallOptions& options, const Body& body);

  /// Runs a collective set-up step of this host's ranks. If it throws on any rank, it does on all.
  void on_every_host(const char* step, const std::function<void()>& action);

 private:
  Communicator local_;
  Engine& engine_;
  Network network_;
  int max_blocks_;
  std::unique_ptr<Steps> steps_;
  std::shared_ptr<Gateway> gateway_;
  CallLog log_ = {};
};

}  // namespace kingpost::detail::hosts
