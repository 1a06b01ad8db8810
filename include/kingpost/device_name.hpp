// Names the CPU or one GPU.
#pragma once

#include <string>
#include <string_view>

namespace kingpost {

/// Where a rank's buffers lie and its calls run.
class Device {
 public:
  static constexpr Device cpu() { return Device(-1); }
  /// Throws std::invalid_argument for a negative index.
  static Device cuda(int index);
  /// From "cpu", "cuda" (GPU 0) or "cuda:N".
  static Device parse(std::string_view text);

  [[nodiscard]] constexpr bool is_cuda() const { return index_ >= 0; }
  /// The GPU's ordinal, or -1.
  [[nodiscard]] constexpr int index() const { return index_; }
  [[nodiscard]] std::string to_string() const;
  friend constexpr bool operator==(Device, Device) = default;

 private:
  explicit constexpr Device(int index) : index_(index) {}
  int index_;
};

}  // namespace kingpost
