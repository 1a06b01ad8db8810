// How a host thread reads and writes the memory of a window, at once and beside whatever kernels
// run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "kingpost/protocol/remote_queue.hpp"

namespace kingpost::detail {

/// Any thread may call them.
class Hands {
 public:
  Hands() = default;
  Hands(const Hands&) = delete;
  Hands& operator=(const Hands&) = delete;
  Hands(Hands&&) = delete;
  Hands& operator=(Hands&&) = delete;
  virtual ~Hands() = default;

  /// Either end may be in host memory.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual std::uint64_t atomic(std::uint64_t* word, const RemoteRequest& request) = 0;
};

class Backend;
std::shared_ptr<Hands> make_gpu_hands(Backend& backend, int device);
/// It takes the word, a RemoteRequest, and where to store the old value.
const void* atomic_kernel_entry();

}  // namespace kingpost::detail
