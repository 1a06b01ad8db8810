#include "program.hpp"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <utility>
#include <vector>

#include "base/settings.hpp"

namespace kingpost::bench {
namespace {

using namespace std::chrono_literals;

constexpr int wrong_elements_status = 1;
constexpr int bad_flags_status = 2;
constexpr int failure_status = 3;

void complain(const std::string& message) {
  std::fputs((program_invocation_short_name + (": " + message) + "\n").c_str(), stderr);
}

}  // namespace

int run_program(int argc, char** argv, bool (*body)(Arguments)) {
  // CUDA reads these when it starts. With its defaults, ranks that share a GPU can deadlock: two
  // streams may share a hardware queue, and loading a kernel waits for the running ones.
  // Processes have their own queues, of which MPS has too few for so many each.
  if (!detail::read_launcher()) set_default_variable("CUDA_DEVICE_MAX_CONNECTIONS", "32");
  set_default_variable("CUDA_MODULE_LOADING", "EAGER");
  try {
    if (body(std::vector<std::string>(argv + 1, argv + argc))) return 0;
    complain("some results were wrong");
    return wrong_elements_status;
  } catch (const std::invalid_argument& error) {
    complain(error.what());
    return bad_flags_status;
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

void require(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

void fail(const std::string& message) {
  complain(message);
  std::_Exit(failure_status);
}

void set_default_variable(const char* name, const std::string& value) {
  setenv(name, value.c_str(), 0);
}

Watchdog::Watchdog(Seconds timeout)
    : timeout_(timeout), thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void Watchdog::begin_step(std::string step) { begin(std::move(step), timeout_ + 5s); }

void Watchdog::begin_slow_step(std::string step) { begin(std::move(step), timeout_ + 30s); }

void Watchdog::begin(std::string step, Seconds allowance) {
  const std::scoped_lock lock(mutex_);
  step_ = std::move(step);
  deadline_ = std::chrono::steady_clock::now() + std::chrono::ceil<std::chrono::seconds>(allowance);
}

void Watchdog::watch(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stopped_.wait_for(lock, stop, 500ms, [&] { return stop.stop_requested(); })) {
    if (std::chrono::steady_clock::now() > deadline_) {
      fail("stuck in " + step_ + "; if it is merely slow, raise --timeout");
    }
  }
}

}  // namespace kingpost::bench
