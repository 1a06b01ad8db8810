// Batches of picks that any rank can compute for all, and a plain account of where they must go.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "kingpost/moe.hpp"
#include "support/rank.hpp"

namespace kingpost::test {

using Numbers = std::vector<std::int32_t>;

template <class T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto view = std::as_bytes(std::span(values));
  return {view.begin(), view.end()};
}

/// Waits for the rank's streams.
template <class T = std::int32_t>
std::vector<T> download(const Rank& rank, ConstArray array) {
  std::vector<T> values(array.bytes() / sizeof(T));
  rank.engine().download(std::as_writable_bytes(std::span(values)),
                         static_cast<const std::byte*>(array.data));
  return values;
}

struct Planned {
  Numbers quota;
  Numbers replicas;
};

/// On the CPU.
Planned plan_on_host(const std::vector<std::int64_t>& loads, const moe::Layout& layout,
                     const moe::PlanOptions& options = {});

/// Expects every rule of a plan to hold, and returns the busiest rank's tokens.
std::int64_t check_plan(const Planned& plan, const std::vector<std::int64_t>& loads,
                        const moe::Layout& layout, const moe::PlanOptions& options = {});

struct Batch {
  /// Expert e is picked in proportion to (e + 1)^-skew, and one pick in nine is none. A token's
  /// experts differ, and with `sorted` ascend with the nones last, as in a dense map.
  Batch(moe::Layout given, int picks_a_token, const std::vector<int>& tokens, double skew,
        std::uint64_t seed, const moe::PlanOptions& options = {}, bool sorted = false);

  [[nodiscard]] std::size_t tokens(int rank) const { return picks[rank].size() / top_k; }
  /// One rank's picks as int32, int64, or a dense map of uint8.
  [[nodiscard]] Bytes routing(int rank, DataType type) const;
  [[nodiscard]] int physical_of(int expert, int rank) const;

  moe::Layout layout;
  int top_k;
  int slots;
  /// By rank, and then by pick.
  std::vector<Numbers> picks;
  std::vector<Numbers> physical;
  /// [ranks, experts]
  Numbers loads;
  std::vector<std::int64_t> totals;
  Planned plan;

  struct Origin {
    int rank;
    std::size_t pick;
  };
  /// By physical expert, in the order of its rows.
  std::vector<std::vector<Origin>> rows;

 private:
  void seat_picks();
};

}  // namespace kingpost::test
