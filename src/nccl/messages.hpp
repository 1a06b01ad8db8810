// One rank's sends and receives in a group, as exchanges.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "nccl/call.hpp"

namespace kingpost::nccl {

class Messages {
 public:
  /// In the order of the program's calls, which must outlive this.
  void add(const Call& call) { calls_.push_back(&call); }
  [[nodiscard]] bool empty() const { return calls_.empty(); }

  /// Comes after the last `add`. Throws if the messages to this rank itself do not pair up.
  void plan();
  /// The exchanges that the messages need.
  [[nodiscard]] std::size_t rounds() const { return rounds_.size(); }
  /// Comes before the first round, and may allocate.
  void prepare(Stream stream);
  void issue(std::size_t round, Stream stream);

 private:
  struct Round {
    std::vector<Send> sends;
    std::vector<Recv> recvs;
  };

  /// A receive that overlaps another message. It lands in scratch memory and is then copied.
  struct Detour {
    Array destination;
    std::size_t round;
    std::size_t index;
    std::size_t offset;
  };

  void check_own_messages() const;
  [[nodiscard]] std::vector<std::size_t> assign_rounds() const;
  [[nodiscard]] std::vector<bool> find_overlaps() const;

  std::vector<const Call*> calls_;
  std::vector<Round> rounds_;
  std::vector<Detour> detours_;
  std::size_t detour_bytes_ = 0;
  std::shared_ptr<std::byte> scratch_;
};

}  // namespace kingpost::nccl
