#include "remote/target.hpp"

#include "bootstrap/watchdog.hpp"

namespace kingpost::detail {

Target::Target(net::Mesh& mesh, bool uses_gpu)
    : mesh_(mesh), has_lost_write_(mesh.size()), uses_queue_(uses_gpu) {
  mesh.on(net::Kind::request, [this](const net::Envelope& envelope, std::string_view payload) {
    return receive(envelope, payload);
  });
  if (uses_gpu) thread_ = start_quiet_thread([this] { serve_queue(); });
}

void Target::admit(const std::shared_ptr<const Exposure>& exposure) {
  const auto lock = mesh_.lock();
  exposures_[exposure->id] = exposure;
}

void Target::withdraw(std::uint64_t id) {
  const auto lock = mesh_.lock();
  exposures_.erase(id);
}

void Target::stop() {
  {
    const auto lock = mesh_.lock();
    stopping_ = true;
  }
  queued_.notify_one();
  if (thread_.joinable()) thread_.join();
}

bool Target::receive(const net::Envelope& envelope, std::string_view payload) {
  const std::optional<WireRequest> wanted = WireRequest::parse(envelope.words, payload.size());
  if (!wanted || stopping_) return wanted.has_value();
  Order order = {static_cast<int>(envelope.source), *wanted, nullptr};
  const auto entry = exposures_.find(wanted->id);
  if (entry != exposures_.end() &&
      entry->second->holds(mesh_.rank(), wanted->request.offset, wanted->length())) {
    order.exposure = entry->second;
  }
  if (uses_queue_) {
    queue_.emplace_back(order, payload);
    queued_.notify_one();
  } else {
    reply(order, perform(order, payload));
  }
  return order.exposure || wanted->request.verb == RemoteVerb::flush;
}

Target::Outcome Target::perform(const Order& order, std::string_view payload) const {
  const RemoteRequest& request = order.wanted.request;
  if (request.verb == RemoteVerb::flush) return {true, 0, {}, nullptr};
  if (!order.exposure) return {};
  Hands& hands = *order.exposure->hands;
  std::byte* const place = order.exposure->shares[mesh_.rank()] + request.offset;
  Outcome outcome = {true, 0, {}, order.exposure};
  if (request.verb == RemoteVerb::put) {
    hands.copy(place, payload.data(), payload.size());
  } else if (request.verb != RemoteVerb::get) {
    outcome.answer = hands.atomic(reinterpret_cast<std::uint64_t*>(place), request);
  } else if (!hands.lends_memory()) {
    const auto copy = std::make_shared<std::string>(request.value, '\0');
    hands.copy(copy->data(), place, copy->size());
    outcome = {true, 0, *copy, copy};
  } else {
    outcome.data = {reinterpret_cast<const char*>(place), request.value};
  }
  return outcome;
}

void Target::reply(const Order& order, const Outcome& outcome) {
  bool is_served = outcome.is_served;
  if (order.wanted.token == 0) {
    if (!is_served) has_lost_write_[order.source] = true;
    return;
  }
  if (order.wanted.request.verb == RemoteVerb::flush) {
    is_served = !has_lost_write_[order.source];
    has_lost_write_[order.source] = false;
  }
  mesh_.send(order.source, net::Kind::reply,
             {order.wanted.token, is_served ? 1U : 0U, outcome.answer}, outcome.data,
             outcome.owner);
}

void Target::serve_queue() {
  pthread_setname_np(pthread_self(), "kingpost-target");
  for (auto lock = mesh_.lock();;) {
    queued_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const auto [order, payload] = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    Outcome outcome;
    try {
      outcome = perform(order, payload);
    } catch (const Error&) {
      outcome.is_served = false;
    }
    lock.lock();
    reply(order, outcome);
  }
}

}  // namespace kingpost::detail
