// What set-up has found out about the paths between a host's ranks.
#pragma once

#include <optional>
#include <vector>

#include "job/host/page.hpp"

namespace kingpost::detail {

class HostPaths {
 public:
  /// The page must outlive it. `job_ranks` are what reasons call its ranks, if not their indices.
  explicit HostPaths(const Page& page, std::vector<int> job_ranks = {});

  /// Whether every rank has looked at every other.
  [[nodiscard]] bool are_known() const { return are_known_; }
  /// The same in both directions.
  [[nodiscard]] PeerPath between(int first, int second) const;
  /// Whether all that the two send each other crosses NVLink.
  [[nodiscard]] bool is_nvlink(int first, int second) const;
  /// The ranks that cannot use peer memory with some rank.
  [[nodiscard]] RankSet obstructed() const { return obstructed_; }

 private:
  struct Direction {
    int from;
    int to;
  };

  [[nodiscard]] Reach reach(Direction way) const { return page_.members[way.from].reach[way.to]; }

  [[nodiscard]] Direction worse_way(int first, int second) const;

  const Page& page_;
  std::vector<int> job_ranks_;
  bool are_known_ = true;
  RankSet obstructed_;
  /// The first pair that rules out peer memory.
  std::optional<Direction> obstacle_;
};

}  // namespace kingpost::detail
