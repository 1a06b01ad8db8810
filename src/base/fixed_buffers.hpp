// Equal buffers in memory that somebody else owns, such as pinned memory.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

namespace kingpost::detail {

/// Any thread may use it. The memory must outlive what has been given out, but this object need
/// not.
class FixedBuffers {
 public:
  FixedBuffers() = default;
  FixedBuffers(std::byte* first, std::size_t bytes, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) free_->buffers.push_back(first + i * bytes);
  }

  /// Null if all are taken.
  [[nodiscard]] std::shared_ptr<std::byte[]> take() const {
    const std::scoped_lock lock(free_->mutex);
    if (free_->buffers.empty()) return nullptr;
    std::byte* const buffer = free_->buffers.back();
    free_->buffers.pop_back();
    return {buffer, [list = free_](std::byte* used) {
              const std::scoped_lock relock(list->mutex);
              list->buffers.push_back(used);
            }};
  }

 private:
  struct FreeList {
    std::mutex mutex;
    std::vector<std::byte*> buffers;
  };

  std::shared_ptr<FreeList> free_ = std::make_shared<FreeList>();
};

}  // namespace kingpost::detail
