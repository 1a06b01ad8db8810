// How one op sends, receives and adds partial results: in host memory, or on the device.
#pragma once

#include <memory>
#include <span>

#include "engine/multihost/combiner.hpp"
#include "engine/multihost/network_op.hpp"

namespace kingpost::detail::multihost {

class Summation {
 public:
  /// The device adds if there are `device_inboxes`. `longest_bytes` is the most that one rank takes
  /// from another, and must be the same at both ends.
  Summation(OpContext& op, const Combiner& arithmetic, std::span<std::byte> device_inboxes,
            std::size_t longest_bytes);

  OpContext& context;
  const Combiner& combiner;

  [[nodiscard]] int strands() const { return strands_.count; }
  /// The most elements that a strand takes from each other host at a time.
  [[nodiscard]] std::size_t shard_count() const {
    return strands_.piece_bytes / combiner.partial_bytes(1);
  }

  /// A strand has one inbox for each other host, and at least two.
  struct Inboxes {
    std::shared_ptr<std::byte[]> memory;
    std::size_t stride_bytes;

    [[nodiscard]] std::byte* operator[](int index) const {
      return memory.get() + index * stride_bytes;
    }
  };
  [[nodiscard]] Inboxes inboxes(int strand, int number, std::size_t count) const;

  [[nodiscard]] Task send(const Path& path, ConstArray piece) const;
  [[nodiscard]] Task receive(const Path& path, Array piece) const;

  /// Adds `terms` partial results in order: `own` at `own_place`, and inboxes from `first` on,
  /// which it may overwrite. With `is_last`, `to` gets elements of the result's type.
  struct Sum {
    std::byte* first;
    std::size_t stride_bytes;
    int terms;
    const std::byte* own;
    int own_place;
    std::byte* to;
    std::size_t count;
    bool is_last;
  };
  [[nodiscard]] Task add(Sum sum) const;

  /// Receives every other host's partial result for `own`, and adds all in host order. It first
  /// waits for `sends` too, which may read what the result replaces.
  [[nodiscard]] Task gather_and_finish(int strand, std::vector<Task> sends, const std::byte* own,
                                       std::byte* result, std::size_t count) const;

 private:
  std::span<std::byte> device_inboxes_;
  Strands strands_;
};

/// The most that a rank takes into host memory from each of `sources` at a time.
std::size_t shard_bytes(int sources);

}  // namespace kingpost::detail::multihost
