// A call across hosts is a sequence of steps: calls among this host's ranks, moves within the
// rank's memory, and ops on the data channel. On the CPU each is done at once, and on a GPU it is
// queued.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "base/immovable.hpp"
#include "engine/local/executor.hpp"
#include "engine/multihost/moves.hpp"
#include "engine/multihost/runner.hpp"

namespace kingpost::detail::multihost {

/// Where a chunk's partial results lie while hosts add them up.
struct ChunkBuffers {
  std::byte* partial = nullptr;
  std::byte* result = nullptr;
  /// With these the device adds. Without them the host does, and can address the other two.
  std::span<std::byte> inboxes = {};
};

struct Scratch {
  /// The size of each buffer. It is the same on all ranks.
  std::size_t bytes = 0;
  // On the device.
  std::byte* packed = nullptr;
  std::byte* gathered = nullptr;
  std::array<ChunkBuffers, slot_count> slots = {};
  /// In pinned memory, for a GPU's calls whose partial results have at most `short_bytes`. The host
  /// adds those sooner than it could ask the GPU to.
  ChunkBuffers pinned = {};
  std::size_t short_bytes = 0;

  static constexpr int device_buffers(bool has_inboxes) {
    return 2 + slot_count * (has_inboxes ? 3 : 2);
  }

  static Scratch at(std::byte* device, std::size_t bytes, bool has_inboxes) {
    const auto next = [&] { return std::exchange(device, device + bytes); };
    Scratch scratch = {bytes, next(), next()};
    for (ChunkBuffers& slot : scratch.slots) {
      slot = {next(), next()};
      if (has_inboxes) slot.inboxes = {next(), bytes};
    }
    return scratch;
  }
};

/// Issues the sends and receives within this host.
using NearbyMessages = std::function<void(Stream, const Companion*)>;

class Steps : Immovable {
 public:
  explicit Steps(MultiHostGroup& network) : runner(network) {}
  virtual ~Steps() = default;

  Runner runner;
  Scratch scratch;
  /// All the memory that it holds.
  std::size_t held_bytes = 0;

  /// Begins a call, after the last one in each of `lanes`. Returns the stream for its steps.
  virtual Stream begin(const CallHead& head, std::span<const int> lanes) = 0;
  /// Ends it. If the communicator `has_failed`, or a step fails, it sets all bits of the outputs.
  virtual void end(std::span<const NamedBuffer> buffers, bool has_failed) = 0;

  /// A collective's first step.
  virtual void announce(NetworkOp op) = 0;
  /// They must not depend on each other.
  virtual void move(std::span<const Move> moves) = 0;
  /// A collective's ops must be finished in the order started.
  virtual void start(int slot, NetworkOp op) = 0;
  /// Later steps come after the slot's op.
  virtual void finish(int slot) = 0;
  /// Runs sends and receives. Those of `nearby`, if given, progress with them.
  virtual void exchange(NetworkOp op, const NearbyMessages& nearby) = 0;
  /// Puts the steps so far into the stream, before a call on this host.
  virtual void flush() {}

  /// Waits for the calls that were issued and not captured.
  virtual void wait_idle() = 0;
};

/// A CPU's ops address its buffers. Its `proxied` ones go through the proxy, as a GPU's do.
std::unique_ptr<Steps> make_cpu_steps(MultiHostGroup& network, LocalExecutor& local);
std::unique_ptr<Steps> make_proxied_steps(MultiHostGroup& network, LocalExecutor& local);
std::unique_ptr<Steps> make_gpu_steps(MultiHostGroup& network, LocalExecutor& local);

/// The size of a scratch buffer, for steps that hold `buffers` times as much.
std::size_t scratch_bytes(const JobInfo& job, int buffers);

/// For a CPU: runs `remote` on a thread of its own while the caller, whose waits ask whether the
/// user has interrupted them, runs `nearby`.
void run_beside(MultiHostGroup& network, const std::function<void()>& remote,
                const NearbyMessages& nearby);

}  // namespace kingpost::detail::multihost
