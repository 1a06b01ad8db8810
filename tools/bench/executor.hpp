// One rank's device: it owns the stream, fills and checks buffers, and times batches of calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "kingpost/kingpost.hpp"
#include "pattern.hpp"

namespace kingpost::bench {

/// Ranks that share a GPU wait for each other's kernels in allocations and the like. So while any
/// rank may be inside a collective, the others use only `time_batch` and `wait`.
class Executor {
 public:
  virtual ~Executor() = default;

  [[nodiscard]] virtual CUstream_st* stream() const = 0;
  [[nodiscard]] virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  virtual void upload(void* target, const void* source, std::size_t bytes) = 0;
  virtual void download(void* target, const void* source, std::size_t bytes) = 0;

  /// Sets all bits.
  virtual void poison(void* data, std::size_t bytes) = 0;
  virtual void fill(const Region& region, const Pattern& pattern) = 0;
  /// Adds the elements that differ from the pattern to the tally.
  virtual void check(const Region& region, const Pattern& pattern) = 0;
  /// Returns the tally and clears it.
  [[nodiscard]] virtual std::uint64_t take_wrong() = 0;

  /// Spins, in the order of the calls.
  virtual void delay(Seconds length) = 0;

  /// Prepares a warm-up batch and a timed batch of `calls` calls each, and runs neither. `call`
  /// takes a number that picks its buffers, and must live until `drop_batches`.
  virtual void record_batches(int calls, const std::function<void(int)>& call) = 0;
  /// The last step before the ranks meet to run their batches.
  virtual void get_ready() = 0;
  /// Runs both batches without a pause and returns how long the second took.
  [[nodiscard]] virtual Seconds time_batch() = 0;
  virtual void drop_batches() = 0;
  virtual void wait() = 0;
};

std::unique_ptr<Executor> make_cpu_executor();

/// Makes `device` current on this thread. If `cold`, a plain kernel precedes every call, the two
/// batches number their calls apart, and `get_ready` empties the L2 cache. A batch is a graph
/// unless `eager`.
std::unique_ptr<Executor> make_gpu_executor(Device device, bool cold, bool eager = false);

struct GpuFacts {
  std::string name;
  /// Touching this much memory pushes everything else out of the L2 cache.
  std::size_t eviction_bytes;
  int driver_version;
  int runtime_version;
};

GpuFacts gpu_facts(Device device);
void create_context(Device device);

}  // namespace kingpost::bench
