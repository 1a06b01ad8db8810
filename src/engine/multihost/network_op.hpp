// An op is the part of a call that uses the data channel. A context is one run of it: a graph may
// replay an op many times.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/buffer_pool.hpp"
#include "base/immovable.hpp"
#include "engine/multihost/staging.hpp"
#include "engine/multihost/task.hpp"
#include "engine/parts.hpp"
#include "job/multihost/group.hpp"

namespace kingpost::detail::multihost {

class OpContext;

/// A short buffer of the device's, which a kernel copies to or from pinned memory around the op.
struct Mirror {
  std::byte* data;
  std::size_t bytes;
  bool is_output;
  std::size_t offset = 0;
};

struct NetworkOp {
  Operation operation;
  /// The object outlives the task, which may refer to what it has captured.
  std::function<Task(OpContext&)> work;
  /// At least what its longest piece on the device has.
  std::size_t device_bytes = 0;
  /// All that it sends and receives, or nothing.
  std::vector<Mirror> mirrors = {};
  /// Whether its blocks read what it receives. A kernel that is running need not see what a network
  /// card writes, so such an op's pieces are staged even with GPUDirect.
  bool adds_on_device = false;
  /// The blocks that wait for it. With none, a stage does.
  int servers = 0;

  void sends(ConstArray array) {
    if (array.count != 0)
      mirrors.push_back(
          {static_cast<std::byte*>(const_cast<void*>(array.data)), array.bytes(), false});
  }
  void receives(Array array) {
    if (array.count != 0)
      mirrors.push_back({static_cast<std::byte*>(array.data), array.bytes(), true});
  }

  [[nodiscard]] bool is_collective() const {
    return operation < Operation::send || operation > Operation::exchange;
  }
};

/// Two ranks' pieces match in the order in which they are posted on a lane. So at any time only one
/// task may send on a path, and only one receive.
struct Path {
  int peer;
  int lane;
  net::Tag label;

  [[nodiscard]] Path on_strand(int strand) const { return {peer, lane + strand, label}; }
};

/// How a transfer is cut. Both ends must work out the same.
struct Strands {
  int count = 1;
  std::size_t piece_bytes = net::payload_limit;
};

using Transfers = std::vector<std::shared_ptr<net::Transfer>>;

/// All of it runs under the data channel's lock. A task that meets trouble fails the communicator
/// and never ends.
class OpContext : Immovable {
 public:
  /// Without `staging` the host can address the device's buffers. Its slot gives a collective's op
  /// its lanes.
  OpContext(MultiHostGroup& shared, BufferPool& buffers, std::shared_ptr<const NetworkOp> op,
            int slot, std::optional<Staging> staging);

  MultiHostGroup& network;

  // For whoever runs it.

  /// Returns whether it has ended.
  bool poll();
  /// Changes whenever it has got further.
  [[nodiscard]] std::uint64_t progress() const;
  /// For an op that has stood still for `waited`: fails the communicator if that is hopeless.
  /// Returns the ranks that it waits for.
  std::vector<int> inspect(Clock::duration waited);
  [[nodiscard]] bool is_collective() const { return op_->is_collective(); }
  [[nodiscard]] bool has_staging() const { return staging_.has_value(); }
  [[nodiscard]] std::size_t bytes_sent() const { return bytes_sent_; }

  // For its tasks: pieces in host memory.

  /// In the current collective.
  [[nodiscard]] Path path(int peer, int strand = 0) const {
    return {peer, first_lane_ + strand, network.label()};
  }
  /// For a transfer of `bytes`, of which a rank has up to `peers` under way in each direction.
  [[nodiscard]] Strands strands_for(std::size_t bytes, int peers) const;
  void post_send(Transfers& transfers, const Path& path, const void* data, std::size_t bytes);
  void post_receive(Transfers& transfers, const Path& path, void* data, std::size_t bytes);
  /// Waits for them, and empties the list.
  Task complete(Transfers& transfers);
  Task send_from_host(Path path, const void* data, std::size_t bytes);
  Task receive_to_host(Path path, void* data, std::size_t bytes);
  /// Host memory, not cleared.
  std::shared_ptr<std::byte[]> borrow(std::size_t bytes) { return buffers_.take(bytes); }

  // The device's buffers.

  Task copy(CopyKind kind, void* to, const void* from, std::size_t bytes);
  /// For an op with staging.
  Task carry_out(WorkOrder order);
  /// At most one payload. It may be packed on its way.
  Task send_piece(Path path, ConstArray piece);
  Task receive_piece(Path path, Array piece);
  /// `peers` is as for `strands_for`.
  Task send(Path path, ConstArray array, int peers);
  Task receive(Path path, Array array, int peers);

  /// Ends when all ranks of this host have announced the same collective.
  Task agree_on_host();
  /// Fails the communicator for what this rank has found.
  Task report(Fault fault);

 private:
  Task run();
  bool has_ended(const net::Transfer& transfer);
  void suspect_mismatch(int peer);
  [[nodiscard]] Site site() const;
  /// Whether the network reads and writes the device's memory itself.
  [[nodiscard]] bool is_direct() const {
    return staging_ && network.has_gpudirect && !op_->adds_on_device;
  }
  /// Where the network finds or leaves a piece of the device's, if it needs no order for that.
  [[nodiscard]] std::optional<std::byte*> reach(const void* data, std::size_t bytes,
                                                bool is_output) const;
  /// For one piece. It is pinned if there is some to spare.
  std::shared_ptr<std::byte[]> staging_buffer(std::size_t bytes);

  BufferPool& buffers_;
  std::shared_ptr<const NetworkOp> op_;
  int first_lane_;
  std::optional<Staging> staging_;
  std::uint64_t steps_ = 0;
  std::size_t bytes_sent_ = 0;
  /// Where waits note their peers, during `inspect`.
  std::vector<int>* awaited_ = nullptr;
  std::optional<Task> task_;
};

/// Cuts `length` into pieces, or into one if it is 0, and runs `piece(strand, offset, length)` for
/// each. A strand's pieces follow each other, and the strands overlap.
using PieceTask = std::function<Task(int strand, std::size_t offset, std::size_t length)>;
Task in_strands(std::size_t length, std::size_t piece_length, int strands, const PieceTask& piece);

/// The same for the elements of an array.
template <class Void, class Piece>
Task in_strands(BasicArray<Void> array, Strands strands, Piece piece) {
  const PieceTask task = [&](int strand, std::size_t first, std::size_t count) {
    return piece(strand, Parts::slice(array, first, count));
  };
  co_await in_strands(array.count, strands.piece_bytes / size_of(array.type), strands.count, task);
}

/// Runs `body` beside an empty message to and from every other host, so that it ends only if all
/// ranks have begun the same collective.
Task with_greetings(OpContext& context, Task body);

}  // namespace kingpost::detail::multihost
