// What every layer needs of Linux: descriptors, threads and random numbers.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

namespace kingpost::detail {

/// Throws an Error that names what failed and the reason in errno.
[[noreturn]] void throw_system_error(std::string_view action);

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// Starts a thread that takes none of the application's signals. `name` has at most 15 characters.
std::thread start_quiet_thread(const char* name, std::function<void()> body);

/// 32 random hexadecimal digits.
std::string random_token();

std::size_t host_page_bytes();

/// Those that this thread may run on.
int usable_cores();

/// What `ulimit -n` gives.
std::size_t descriptor_limit();

}  // namespace kingpost::detail
