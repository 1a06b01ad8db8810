// The host's side of the device API.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

namespace kingpost {

namespace device {
struct Handle;
}

inline constexpr std::size_t default_channel_bytes = std::size_t{512} << 10;

/// Owns the memory of a set of channels. Copies share it.
class Channels {
 public:
  /// What a kernel takes as an argument, by value. It is valid while these channels are alive and
  /// their communicator is open, in any number of launches and graph replays.
  [[nodiscard]] const device::Handle& handle() const { return *handle_; }

 private:
  friend class Communicator;
  explicit Channels(std::shared_ptr<const device::Handle> handle) : handle_(std::move(handle)) {}

  std::shared_ptr<const device::Handle> handle_;
};

}  // namespace kingpost
