// Keeps calls in the order issued, whatever their streams.
//
// A lane is a sequence of calls that must not overtake each other: the collectives, or the messages
// to or from one peer. An event follows every call, and a call waits for its lanes' last events if
// they were on another stream. It is recorded at once because the user may destroy the stream.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <functional>
#include "base/immovable.hpp"
#include "memory/cuda/driver.hpp"

namespace kingpost::detail {

struct StreamUse {
  cudaStream_t stream = nullptr;
  /// Tells streams apart, also when a handle is reused.
  std::uint64_t stream_id = 0;
  /// Tells captures apart, and is 0 outside one. Calls are ordered only within one.
  std::uint64_t capture_id = 0;

  static StreamUse of(cudaStream_t stream);
};

/// It belongs to the GPU that is current when it is made.
class Event : Immovable {
 public:
  Event();
  ~Event();

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }
  [[nodiscard]] cudaEvent_t get() const { return event_; }
  /// What comes next on `later` waits for what `earlier` has so far.
  void order(cudaStream_t earlier, cudaStream_t later) const;

 private:
  Gpu gpu_;
  cudaEvent_t event_ = nullptr;
};

/// A stream of the library's own. The GPU must be current when it is made.
class SideStream : Immovable {
 public:
  explicit SideStream(const Gpu& gpu);
  ~SideStream();

  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  /// What comes next on this stream waits for what `other` has so far.
  void follow(cudaStream_t other) const { event_.order(other, stream_); }

 private:
  Gpu gpu_;
  cudaStream_t stream_ = nullptr;
  Event event_;
};

/// The GPU must be current, but for `wait_idle`.
class StreamOrder : Immovable {
 public:
  /// `on_stall` runs now and then while the host waits.
  explicit StreamOrder(int lanes, std::function<void()> on_stall = [] {});

  /// Begins a call after the last one in each of `lanes`, and returns the stream for it.
  ///
  /// Ranks that share a context also share its default stream, where each would wait for ever
  /// behind another. They give a `detour`: their calls run there instead, and end before they
  /// return.
  StreamUse begin(StreamUse use, std::span<const int> lanes, const SideStream* detour = nullptr);
  /// Takes what `begin` returned.
  void end(const StreamUse& use, std::span<const int> lanes);
  /// Waits for the calls that were not captured, whatever GPU is current and whoever is capturing.
  void wait_idle() const;

 private:
  /// The end of a call that is the last in `lanes` lanes.
  struct Mark {
    Event event;
    StreamUse use;
    int lanes = 0;
  };

  struct Marks {
    explicit Marks(int lanes) : all(lanes), last(lanes) {}

    /// As many as there are lanes, so one is free once a call's lanes have let go of theirs.
    std::vector<Mark> all;
    std::vector<Mark*> last;
  };

  Marks& marks_for(const StreamUse& use) { return use.capture_id != 0 ? captured_ : plain_; }

  Marks plain_;
  Marks captured_;
  std::function<void()> on_stall_;
};

}  // namespace kingpost::detail
