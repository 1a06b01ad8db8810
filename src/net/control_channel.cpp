#include "net/control_channel.hpp"

#include "base/process_shared.hpp"

namespace kingpost::detail::net {
namespace {

constexpr std::uint64_t overtaking_limit = 256;
/// The thread lets go of the lock after so many rounds.
constexpr int rounds_in_a_row = 16;
/// Accesses come in runs, and waking the thread costs their sender more than a short one takes.
constexpr std::chrono::microseconds polling_time(100);

}  // namespace

ControlChannel::ControlChannel(std::unique_ptr<Worker> worker, std::vector<std::string> addresses,
                               int rank)
    : rank_(rank),
      links_(addresses.size()),
      thread_(process_shared<ProgressThread>("control", +"kingpost-ctl")),
      worker_(std::move(worker)) {
  for (Link& link : links_) link.peer.last_heard = Clock::now();
  worker_->introduce(std::move(addresses), *this);
}

void ControlChannel::start(Tick tick) {
  tick_ = std::move(tick);
  thread_->add(*this);
}

void ControlChannel::stop() {
  thread_->remove(*this);
  const auto held = lock();
  worker_.reset();
}

void ControlChannel::wake() {
  is_woken_ = true;
  thread_->wake();
}

std::shared_ptr<Transfer> ControlChannel::send(int peer, Kind kind, const Words& words,
                                               std::string_view data,
                                               std::shared_ptr<const void> owner) {
  auto transfer = std::make_shared<Transfer>();
  transfer->peer = peer;
  transfer->envelope = {.source = static_cast<std::uint32_t>(rank_),
                        .kind = kind,
                        .sequence = links_[peer].sent++,
                        .words = words};
  transfer->data = const_cast<char*>(data.data());
  transfer->bytes = data.size();
  transfer->owner = std::move(owner);
  if (peer == rank_) {
    handle(transfer->envelope, data);
    transfer->state = Transfer::State::done;
  } else if (worker_) {
    worker_->send(transfer, Protocol::eager);
  } else {
    transfer->state = Transfer::State::broken;
  }
  return transfer;
}

void ControlChannel::send_copy(int peer, Kind kind, const Words& words, std::string data) {
  const auto kept = std::make_shared<const std::string>(std::move(data));
  send(peer, kind, words, *kept, kept);
}

bool ControlChannel::arrive(const Incoming& incoming) {
  const Envelope& envelope = incoming.envelope;
  Link& link = links_[envelope.source];
  if (incoming.is_claim || envelope.sequence - link.handled > overtaking_limit) {
    ++incidents_.refused;
    return false;
  }
  link.peer.last_heard = Clock::now();
  if (envelope.kind == Kind::request) polls_until_ = link.peer.last_heard + polling_time;
  const std::string_view payload(static_cast<const char*>(incoming.data), incoming.bytes);
  if (envelope.sequence != link.handled) {
    link.ahead.try_emplace(envelope.sequence, envelope, payload);
    return false;
  }
  handle(envelope, payload);
  while (const auto next = link.ahead.extract(++link.handled)) {
    handle(next.mapped().first, next.mapped().second);
  }
  return false;
}

void ControlChannel::handle(const Envelope& envelope, std::string_view payload) {
  const Handler& handler = handlers_[static_cast<int>(envelope.kind)];
  if (!handler || !handler(envelope, payload)) ++incidents_.refused;
}

void ControlChannel::broke(int peer, bool has_closed) {
  Link& link = links_[peer];
  link.peer.is_broken = true;
  // After a long silence the peer's host may have given up on the connection, and the peer live on.
  link.peer.was_reset = has_closed && link.handled != 0 &&
                        Clock::now() - link.peer.last_heard < std::chrono::seconds(2);
  wake();
}

ProgressThread::Rest ControlChannel::serve() {
  int descriptor = -1;
  {
    const auto held = lock();
    int rounds = 0;
    while (rounds < rounds_in_a_row && worker_->progress()) ++rounds;
    if (rounds < rounds_in_a_row && Clock::now() > polls_until_) descriptor = worker_->arm();
  }
  if (is_woken_.exchange(false) || Clock::now() >= tick_at_) tick_at_ = Clock::now() + tick_();
  return {descriptor < 0 ? Clock::now() : tick_at_, descriptor};
}

}  // namespace kingpost::detail::net
