// The ways to run ranks, and a macro that runs one test body on several of them.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>

#include "kingpost/kingpost.hpp"

namespace kingpost::test {

#if defined(KINGPOST_TEST_SANITIZED)
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

/// A size or a number of rounds, and its stand-in for builds that a sanitizer slows down.
template <class T>
constexpr T scaled(const T& full, const T& under_sanitizer) {
  return sanitized ? under_sanitizer : full;
}

/// Sets of back ends, to be joined with `|`.
namespace on {
inline constexpr unsigned cpu_threads = 1U << 0;
inline constexpr unsigned cpu_teams = 1U << 1;
inline constexpr unsigned cpu_processes = 1U << 2;
inline constexpr unsigned gpu_threads = 1U << 3;
inline constexpr unsigned gpu_host_memory = 1U << 4;
/// Processes that share a GPU take turns on it, which costs milliseconds a call.
inline constexpr unsigned gpu_processes = 1U << 5;
inline constexpr unsigned gpu_each_thread = 1U << 6;
inline constexpr unsigned gpu_each_process = 1U << 7;
/// Ranks that are labelled as several hosts, and talk over loopback. The processes are unequal and
/// interleaved, and the threads are in two halves. Those on the CPU use the GPU's queue and proxy.
inline constexpr unsigned cpu_host_processes = 1U << 8;
inline constexpr unsigned cpu_host_threads = 1U << 9;
inline constexpr unsigned gpu_host_threads = 1U << 10;
inline constexpr unsigned hosts = cpu_host_processes | cpu_host_threads | gpu_host_threads;

inline constexpr unsigned cpu = cpu_threads | cpu_teams | cpu_processes;
/// One back end of each kind of device, for tests that the kind of memory does not affect.
inline constexpr unsigned each_device = cpu_teams | gpu_threads | gpu_each_thread;
/// Those and CPU processes, for tests that need several set-ups.
inline constexpr unsigned most = each_device | cpu_processes;
inline constexpr unsigned gpu = gpu_threads | gpu_host_memory | gpu_each_thread;
/// All that can make thousands of calls in a test.
inline constexpr unsigned fast = cpu | gpu;
inline constexpr unsigned all = fast | gpu_processes | gpu_each_process;
}  // namespace on

struct Backend {
  unsigned id = 0;
  const char* name = "";
  bool gpu = false;
  bool processes = false;
  /// Whether ranks go round the GPUs instead of sharing the first.
  bool spread = false;
  bool host_memory = false;
  std::optional<int> max_blocks = std::nullopt;
  bool spans_hosts = false;

  [[nodiscard]] Device device(int rank) const;
  /// Its label, or nothing on one host.
  [[nodiscard]] std::string host(int rank, int ranks) const;
};

using BackendBody = void (*)(const Backend&);

bool register_test(const char* suite, const char* name, unsigned backends, const char* file,
                   int line, BackendBody body);

}  // namespace kingpost::test

/// Defines the tests `suite.name/CpuThreads`, `suite.name/GpuThreads` and so on. The body sees
/// `backend`. A back end that the machine lacks is reported as skipped.
#define KINGPOST_TEST(suite, name, backends)                                                     \
  void suite##name(const ::kingpost::test::Backend& backend);                                    \
  [[maybe_unused]] const bool suite##name##_registered =                                         \
      ::kingpost::test::register_test(#suite, #name, backends, __FILE__, __LINE__, suite##name); \
  void suite##name(const ::kingpost::test::Backend& backend)
