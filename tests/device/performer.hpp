// Runs scripts on a rank's device, with channels and a window of its own.
#pragma once

#include <functional>
#include <vector>

#include "device/script.hpp"
#include "support/rank.hpp"

namespace kingpost::test {

using device::Status;
using Steps = std::vector<Step>;

/// Every team and atom that the back end has. A collective's team is at least a warp.
std::vector<Cast> primitive_casts(const Backend& backend);
std::vector<Cast> collective_casts(const Backend& backend);

class Performer {
 public:
  static constexpr int channel_count = 4;

  /// Collective.
  explicit Performer(Rank& rank, std::size_t channel_bytes = default_channel_bytes);

  /// Collective. Queues a kernel with a block for each list of steps, which must be equally long.
  /// With `replays` it goes through a graph.
  void launch(Cast cast, const std::vector<Steps>& blocks, int replays = 0);
  /// Waits for it, and gives each step's status, on which the team must agree.
  [[nodiscard]] std::vector<Status> statuses();

  /// Collective.
  [[nodiscard]] std::vector<Status> attempt(Cast cast, const Steps& steps);
  [[nodiscard]] std::vector<Status> attempt_alone(Cast cast, const Steps& steps);
  /// Collective. All steps must succeed.
  void perform(Cast cast, const Steps& steps);
  void expect_success();

  device::Handle handle;

 private:
  /// Uploads the steps, and returns what starts them.
  std::function<void()> prepare(Cast cast, const std::vector<Steps>& blocks);

  Rank& rank_;
  Channels channels_;
  Buffer steps_;
  Buffer outcomes_;
  std::size_t step_count_ = 0;
};

/// A window that starts as junk.
class TestWindow {
 public:
  /// Collective.
  TestWindow(Rank& rank, std::size_t bytes);

  [[nodiscard]] WindowHandle handle() const { return window_.handle(); }
  /// These two are collective: no rank goes on before all have their contents.
  void write(const Bytes& contents) const;
  void clear() const { write(Bytes(window_.bytes(), junk)); }
  /// The rest must be junk.
  void expect(Bytes start, DataType type = DataType::bits8) const;

 private:
  Rank& rank_;
  Window window_;
};

}  // namespace kingpost::test
