#include "base/system.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <system_error>

#include "base/text.hpp"
#include "kingpost/error.hpp"

namespace kingpost::detail {

void throw_system_error(std::string_view action) {
  const int code = errno;
  throw Error(text("cannot ", action, ": ", std::generic_category().message(code),
                   code == EMFILE ? " (raise `ulimit -n`)" : ""));
}

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

std::thread start_quiet_thread(const char* name, std::function<void()> body) {
  struct BlockedSignals {
    sigset_t previous = {};
    BlockedSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &previous);
    }
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
  };
  const BlockedSignals blocked;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

std::string random_token() {
  std::array<std::uint8_t, 32> digits = {};
  if (getrandom(digits.data(), digits.size(), 0) < 0) throw_system_error("get random bytes");
  std::string token;
  for (const std::uint8_t digit : digits) token += "0123456789abcdef"[digit % 16];
  return token;
}

int usable_cores() {
  cpu_set_t cores = {};
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

std::size_t descriptor_limit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

std::size_t host_page_bytes() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace kingpost::detail
