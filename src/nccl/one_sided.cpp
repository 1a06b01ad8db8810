#include "nccl/one_sided.hpp"

#include <algorithm>

#include "nccl/errors.hpp"

namespace kingpost::nccl {
namespace {

using detail::Exposure;

constexpr const char* step = "register";

}  // namespace

OneSided::OneSided(const detail::CommunicatorState::Use& executor, int contexts,
                   bool shares_context)
    : members_(executor->members()) {
  members_.require_same(step, "config.numRmaCtx", text(contexts));
  const std::size_t counters = counter_of(0, contexts);
  members_.all_or_none(step, [&] { allocate(executor->local(), counters, shares_context); });
  const std::shared_ptr<Views> views = map_peers(*executor, counters_, counters_->data());
  if (!views) throw Error("register: the ranks cannot map each other's signals");
  if (members_.spans_hosts()) origin_ = executor.attachment<detail::Origin>();
  signals_ = expose(views, counters * sizeof(std::uint64_t));
  if (origin_) proxy_.emplace(*origin_, *port_.queue, *inbox_, *signals_, windows_);
}

void OneSided::allocate(detail::LocalExecutor& local, std::size_t counters, bool shares_context) {
  detail::Backend& backend = local.backend();
  const std::vector<std::uint64_t> zeros(3 * counters + 3);
  const std::size_t bytes = std::span(zeros).size_bytes();
  counters_ = allocate_shareable(local.device(), bytes);
  backend.copy(counters_->data(), zeros.data(), bytes);
  if (members_.spans_hosts()) {
    queue_ = backend.allocate_mapped(sizeof(PutQueue));
    inbox_ = std::make_shared<Inbox>(backend.allocate_mapped(sizeof(DeliveryQueue)));
  }
  auto* const words = reinterpret_cast<std::uint64_t*>(counters_->data());
  port_ = {.workspace = backend.attached(),
           .arrived = words,
           .sent = words + counters,
           .taken = words + 2 * counters,
           .started_blocks = words + 3 * counters,
           .finished_blocks = words + 3 * counters + 1,
           .next_ticket = words + 3 * counters + 2,
           .queue = reinterpret_cast<PutQueue*>(queue_.get()),
           .deliveries = inbox_ ? &inbox_->queue() : nullptr};
  runner_ = make_signal_runner(local.device(), shares_context, [this] {
    if (detail::is_interrupted(members_.options()))
      members_.give_up(detail::Failure::of_rank(detail::Cause::aborted, members_.rank()));
  });
}

std::shared_ptr<const Exposure> OneSided::expose(const std::shared_ptr<Views>& views,
                                                 std::size_t bytes) {
  std::shared_ptr<const Exposure> exposure;
  if (origin_) {
    // The windows that all ranks have dropped are about to be unmapped.
    if (signals_) members_.all_or_none(step, [&] { inbox_->land_through(origin_->access()); });
    try {
      exposure = origin_->expose(step, views->peers, bytes, views, inbox_);
    } catch (const Error&) {
      // Collectives can use the window all the same.
      members_.throw_if_failed();
      if (!signals_) throw;
      return nullptr;
    }
  } else {
    Exposure made = {new_handle(), {}, members_.all_gather(step, std::uint64_t{bytes}), {}, views};
    for (void* const share : views->peers) made.shares.push_back(static_cast<std::byte*>(share));
    exposure = std::make_shared<Exposure>(std::move(made));
  }
  windows_.add(exposure->id, exposure);
  return exposure;
}

void OneSided::drop_unused_windows() {
  wait_idle();
  windows_.erase_if([](const auto& window) { return window.use_count() == 1; });
}

void OneSided::put(const PutRequest& request, Stream stream) {
  members_.throw_if_failed();
  Put put = {.source = static_cast<const std::byte*>(request.source.data),
             .bytes = request.source.bytes(),
             .peer = request.peer,
             .context = request.context,
             .counter = counter_of(request.peer, request.context),
             .offset = request.offset};
  if (request.window) put.window = request.window->id;
  if (std::byte* const counters = signals_->shares[request.peer]) {
    put.signal =
        reinterpret_cast<std::uint64_t*>(counters) + counter_of(members_.rank(), request.context);
    if (request.window) put.destination = request.window->shares[request.peer] + request.offset;
  } else {
    proxy_->wake();
  }
  runner_->put(port_, put, stream);
}

void OneSided::wait(std::span<const ncclWaitSignalDesc_t> wanted, Stream stream) {
  members_.throw_if_failed();
  if (proxy_) proxy_->wake();
  while (!wanted.empty()) {
    SignalWaits batch;
    for (; !wanted.empty() && batch.count < SignalWaits::capacity; wanted = wanted.subspan(1)) {
      const int peer = wanted[0].peer;
      batch.waits[batch.count++] = {
          peer, members_.is_neighbour(peer) ? members_.hosts().index_of(peer) : -1,
          counter_of(peer, wanted[0].ctx), wanted[0].opCnt};
    }
    if (!runner_->wait(port_, batch, stream)) members_.throw_failure();
  }
}

void OneSided::wait_idle() {
  runner_->wait_idle();
  drain();
}

void OneSided::drain() {
  const std::scoped_lock lock(proxy_mutex_);
  if (proxy_) proxy_->drain();
}

void OneSided::close() {
  try {
    wait_idle();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a broken device runs nothing.
  }
  const std::scoped_lock lock(proxy_mutex_);
  proxy_.reset();
}

}  // namespace kingpost::nccl
