// A meeting over TCP. One process runs the hub, on a thread, for as long as set-up takes.
//
// The hub and each rank prove to each other that they hold the job's token, without sending it.
// Then, in each round, every rank sends a part and gets all.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "net/meeting.hpp"
#include "net/messages.hpp"
#include "net/tcp.hpp"

namespace kingpost::detail::net {

class Hub {
 public:
  /// It listens until all ranks have come. A port of 0 takes any.
  Hub(Place place, const Key& secret);
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  Hub(Hub&&) = delete;
  Hub& operator=(Hub&&) = delete;
  ~Hub();

  [[nodiscard]] const Place& place() const { return place_; }
  /// Whether the ranks have come and gone.
  [[nodiscard]] bool has_ended() const { return has_ended_; }

 private:
  Place place_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> has_ended_ = false;
  std::thread thread_;
};

/// Waits until the hub is there.
std::unique_ptr<Meeting> meet_at_hub(const Place& place, const Key& secret, int rank, int size,
                                     const Options& options);

/// What `speaker` shows for the hub's challenge and a rank's knock.
Key proof_of(const Key& secret, const char* speaker, const Key& challenge, Knock knock);

}  // namespace kingpost::detail::net
