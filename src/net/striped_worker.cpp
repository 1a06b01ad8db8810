#include "net/striped_worker.hpp"

#include <algorithm>
#include <deque>
#include <functional>
#include <unordered_map>

#include "base/codec.hpp"
#include "kingpost/error.hpp"

namespace kingpost::detail::net {
namespace {

using namespace std::chrono_literals;

/// Handing a piece to another thread takes longer than sending less.
constexpr std::size_t least_striped_bytes = std::size_t{24} << 10;
/// The same, after a pause in which that thread and the peer's have gone to sleep.
constexpr std::size_t least_waking_bytes = std::size_t{128} << 10;
/// A thread keeps its core for so long after a piece, since the next is seldom far.
constexpr auto spinning_time = 500us;

/// Calls that one thread leaves for another.
template <class... Arguments>
class CallQueue {
 public:
  void push(std::function<void(Arguments...)> call) {
    const std::scoped_lock lock(mutex_);
    calls_.push_back(std::move(call));
    is_empty_ = false;
  }
  [[nodiscard]] bool is_empty() const { return is_empty_; }

  /// Returns whether there were any.
  bool run(Arguments... arguments) {
    if (is_empty_) return false;
    std::unique_lock lock(mutex_);
    const auto calls = std::exchange(calls_, {});
    is_empty_ = true;
    lock.unlock();
    for (const auto& call : calls) call(arguments...);
    return true;
  }

 private:
  std::mutex mutex_;
  std::vector<std::function<void(Arguments...)>> calls_;
  std::atomic<bool> is_empty_ = true;
};

/// A stripe's worker, on its thread. What it hears waits for `tell`.
class ThreadedWorker final : private Worker::Listener, private ProgressThread::Client, Immovable {
 public:
  using Arrive = std::function<void(const Incoming&)>;

  ThreadedWorker(Stripe stripe, std::vector<std::string> addresses, Worker::Listener& listener,
                 Arrive arrive)
      : thread_(std::move(stripe.thread)),
        worker_(std::move(stripe.worker)),
        listener_(listener),
        arrive_(std::move(arrive)) {
    worker_->introduce(std::move(addresses), *this);
    thread_->add(*this);
  }

  /// The claims that nobody has been told of are dropped.
  ~ThreadedWorker() {
    thread_->remove(*this);
    arrive_ = [this](const Incoming& incoming) { worker_->drop(incoming.data); };
    news_.run();
    commands_.run(*worker_);
    worker_.reset();
  }

  void command(std::function<void(Worker&)> call) {
    commands_.push(std::move(call));
    // Either this sees the flag, or `serve` sees the command.
    if (rests_.exchange(false)) thread_->wake();
  }

  bool tell() { return news_.run(); }

  void settle() {
    const std::scoped_lock lock(mutex_);
    commands_.run(*worker_);
    worker_->progress();
  }

 private:
  ProgressThread::Rest serve() override {
    const std::scoped_lock lock(mutex_);
    const bool had_commands = commands_.run(*worker_);
    const Clock::time_point now = Clock::now();
    if (worker_->progress() || had_commands) last_work_ = now;
    if (now - last_work_ < spinning_time) {
      if (now != last_work_) std::this_thread::yield();
      return {now};
    }
    rests_ = true;
    const int descriptor = worker_->arm();
    if (descriptor < 0 || !commands_.is_empty()) return {now};
    // A connection that is being made has to be tried again.
    return {now + 100ms, descriptor};
  }

  bool arrive(const Incoming& incoming) override {
    news_.push([this, incoming] { arrive_(incoming); });
    return true;
  }
  void broke(int peer, bool has_closed) override {
    news_.push([this, peer, has_closed] { listener_.broke(peer, has_closed); });
  }
  void sent_ack(int peer) override {
    news_.push([this, peer] { listener_.sent_ack(peer); });
  }
  void got_ack(int peer) override {
    news_.push([this, peer] { listener_.got_ack(peer); });
  }
  void has_work() override { thread_->wake(); }
  std::shared_ptr<std::byte[]> room_for(std::size_t bytes) override {
    return listener_.room_for(bytes);
  }
  Incidents& incidents() override { return listener_.incidents(); }

  std::shared_ptr<ProgressThread> thread_;
  CallQueue<Worker&> commands_;
  CallQueue<> news_;
  std::atomic<bool> rests_ = false;
  /// Guards these two.
  std::mutex mutex_;
  std::unique_ptr<Worker> worker_;
  Clock::time_point last_work_;

  Worker::Listener& listener_;
  Arrive arrive_;
};

class StripedWorker final : public Worker {
 public:
  explicit StripedWorker(std::vector<Stripe> stripes) : stripes_(std::move(stripes)) {
    for (const Stripe& stripe : stripes_) own_.all.push_back(stripe.worker->address());
  }

  [[nodiscard]] std::string address() const override { return encode(own_); }

  void introduce(std::vector<std::string> encoded, Listener& listener) override {
    // A peer that lacks a stripe gets this rank's own address there, which nothing is sent to.
    std::vector<std::vector<std::string>> by_stripe(stripes_.size());
    for (const std::string& each : encoded) {
      const std::optional<StripeAddresses> theirs = decode<StripeAddresses>(each, 1);
      if (!theirs || theirs->all.empty()) throw Error("init: a rank's address is malformed");
      shared_stripes_.push_back(std::min(theirs->all.size(), stripes_.size()));
      for (std::size_t i = 0; i < stripes_.size(); ++i) {
        by_stripe[i].push_back((i < theirs->all.size() ? *theirs : own_).all[i]);
      }
    }
    first().introduce(std::move(by_stripe[0]), listener);
    for (std::size_t i = 1; i < stripes_.size(); ++i) {
      const auto arrive = [this, &listener, i](const Incoming& incoming) {
        claims_[incoming.data] = &threaded_[i - 1];
        if (!listener.arrive(incoming)) drop(incoming.data);
      };
      threaded_.emplace_back(std::move(stripes_[i]), std::move(by_stripe[i]), listener, arrive);
    }
  }

  void send(std::shared_ptr<Transfer> transfer, Protocol protocol) override {
    const std::size_t stripe = choose_stripe(*transfer);
    if (stripe == 0) return first().send(std::move(transfer), protocol);
    threaded_[stripe - 1].command([=](Worker& worker) { worker.send(transfer, protocol); });
  }

  void fetch(void* claim, std::shared_ptr<Transfer> transfer) override {
    const auto entry = claims_.extract(claim);
    if (!entry) return first().fetch(claim, std::move(transfer));
    entry.mapped()->command([=](Worker& worker) { worker.fetch(claim, transfer); });
  }

  [[nodiscard]] bool hands_over() const override { return first().hands_over(); }

  void drop(void* claim) override {
    const auto entry = claims_.extract(claim);
    if (!entry) return first().drop(claim);
    entry.mapped()->command([=](Worker& worker) { worker.drop(claim); });
  }

  void let_go(int peer) override {
    first().let_go(peer);
    for (ThreadedWorker& each : threaded_)
      each.command([=](Worker& worker) { worker.let_go(peer); });
    settle();
  }

  bool progress() override {
    bool has_moved = false;
    for (ThreadedWorker& each : threaded_) has_moved |= each.tell();
    return first().progress() || has_moved;
  }

  /// What it is told may lead to a fetch, and that to an acknowledgement.
  void settle() override {
    for (ThreadedWorker& each : threaded_) {
      do {
        each.settle();
      } while (each.tell());
    }
  }

  /// The other stripes' news has no descriptor.
  int arm() override { return threaded_.empty() ? first().arm() : -1; }

 private:
  std::size_t choose_stripe(const Transfer& transfer) {
    const std::size_t stripes = shared_stripes_[transfer.peer];
    if (stripes == 1 || transfer.bytes < least_striped_bytes) return 0;
    const Clock::time_point now = Clock::now();
    if (now - std::exchange(last_long_piece_, now) > spinning_time) burst_bytes_ = 0;
    burst_bytes_ += transfer.bytes;
    return burst_bytes_ <= least_waking_bytes ? 0 : ++striped_pieces_ % stripes;
  }

  [[nodiscard]] Worker& first() const { return *stripes_[0].worker; }

  std::vector<Stripe> stripes_;
  StripeAddresses own_;
  /// By peer.
  std::vector<std::size_t> shared_stripes_;
  Clock::time_point last_long_piece_;
  std::size_t burst_bytes_ = 0;
  std::size_t striped_pieces_ = 0;
  /// Those that are not the first stripe's.
  std::unordered_map<void*, ThreadedWorker*> claims_;
  std::deque<ThreadedWorker> threaded_;
};

}  // namespace

std::unique_ptr<Worker> make_striped_worker(std::vector<Stripe> stripes) {
  return std::make_unique<StripedWorker>(std::move(stripes));
}

}  // namespace kingpost::detail::net
