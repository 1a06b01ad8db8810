#include "net/progress_thread.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

namespace kingpost::detail::net {

ProgressThread::ProgressThread(const char* name) : wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wakeup_) throw_system_error("make an eventfd");
  thread_ = start_quiet_thread(name, [this] { run(); });
}

ProgressThread::~ProgressThread() {
  stopping_ = true;
  wake();
  thread_.join();
}

std::unique_lock<std::mutex> ProgressThread::lock_between_rounds() {
  ++callers_;
  std::unique_lock lock(mutex_);
  --callers_;
  return lock;
}

void ProgressThread::add(Client& client) {
  const auto lock = lock_between_rounds();
  clients_.push_back(&client);
  wake();
}

void ProgressThread::remove(Client& client) {
  const auto lock = lock_between_rounds();
  std::erase(clients_, &client);
  wake();
}

void ProgressThread::wake() const { eventfd_write(wakeup_.get(), 1); }

void ProgressThread::run() {
  for (std::vector<pollfd> events; !stopping_;) {
    while (callers_ != 0) std::this_thread::yield();
    events = {{wakeup_.get(), POLLIN, 0}};
    Clock::time_point until = Clock::now() + std::chrono::hours(1);
    {
      const std::scoped_lock lock(mutex_);
      for (Client* const client : clients_) {
        const Rest rest = client->serve();
        until = std::min(until, rest.until);
        if (std::ranges::count(events, rest.descriptor, &pollfd::fd) == 0)
          events.push_back({rest.descriptor, POLLIN, 0});
      }
    }
    const auto rest = std::chrono::ceil<std::chrono::milliseconds>(until - Clock::now()).count();
    poll(events.data(), events.size(), std::max(static_cast<int>(rest), 0));
    eventfd_t rings = 0;
    if (events[0].revents != 0) eventfd_read(wakeup_.get(), &rings);
  }
}

}  // namespace kingpost::detail::net
