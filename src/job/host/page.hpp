// The host memory that the ranks of a group share: the protocol's board, and what the hosts need to
// set up, agree and diagnose. Words that several threads use go through load_acquire and
// store_release.
#pragma once

#include <pthread.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "base/text.hpp"
#include "kingpost/communicator.hpp"
#include "kingpost/protocol/board.hpp"

namespace kingpost::detail {

/// What the memfd is called in /proc/PID/fd.
inline constexpr const char* page_name = "kingpost-board";

/// An encoded Failure. There is room for the longest.
struct StoredFailure {
  std::uint32_t bytes;
  std::array<char, 2688> data;
};

/// The calls that a rank has issued. One thread writes it, and any thread or process reads it.
class CallLog {
 public:
  void add(Operation operation, DataType type, std::uint64_t bytes, bool captured);
  [[nodiscard]] std::uint64_t calls() const { return load_acquire(&calls_); }
  [[nodiscard]] std::uint64_t bytes() const { return load_acquire(&bytes_); }
  /// Oldest first.
  [[nodiscard]] std::vector<CallRecord> recent() const;

 private:
  static constexpr std::uint64_t kept = 64;
  std::uint64_t calls_;
  std::uint64_t bytes_;
  /// Twice `kept`, so that a reader can tell whether the writer has overtaken it.
  std::array<std::uint64_t, 2 * kept> ring_;
};

/// What a rank gives to one round of HostGroup::gather. A long part takes several.
struct Contribution {
  FixedText<16> step;
  /// Of the whole part.
  std::uint32_t bytes;
  std::array<char, 492> payload;
};

/// What a rank passed to `shrink`.
struct ShrinkRequest {
  RankSet excludes;
  bool forces;
};

/// One rank's say in one attempt at shrinking.
struct Ballot {
  /// The members that it proposes.
  RankSet members;
  /// The live ranks that the proposal leaves out although nobody excluded them.
  RankSet silent;
  bool has_quorum;
};

inline constexpr int shrink_attempts = max_ranks;

/// What set-up has found out about one rank's access to another's memory, best first.
enum class Reach : std::uint8_t {
  unknown,
  shared_memory,
  same_gpu,
  nvlink,
  pcie_switch,
  pcie,
  pcie_between_roots,
  /// The peer's GPU is hidden from this process, and NVML cannot say what joins the two.
  unknown_link,
  // Each of the rest puts the workspaces of both ranks into host memory.
  host_memory_asked_for,
  cannot_export,
  no_peer_access,
  mapping_refused,
  hidden_mapping_refused,
  writes_lost,
  reads_wrong,
};

constexpr bool is_obstacle(Reach reach) { return reach >= Reach::host_memory_asked_for; }

struct alignas(64) Member {
  /// Robust, and held for as long as the rank is present, so the kernel tells when it dies.
  pthread_mutex_t life;
  int process;
  FixedText<16> device;
  /// For each peer. These three do not change after set-up.
  std::array<Reach, max_ranks> reach;
  /// What the driver said if it refused a mapping.
  FixedText<120> refusal;
  /// Whether its workspace lies there.
  bool is_in_host_memory;
  /// The rounds that it has contributed to. Rounds use the two contributions in turn.
  std::uint64_t rounds;
  std::array<Contribution, 2> contributions;
  StoredFailure failure;
  /// The attempts at shrinking that it has entered, each after writing its request.
  std::uint64_t attempts;
  std::array<ShrinkRequest, shrink_attempts> requests;
  std::array<Ballot, shrink_attempts> ballots;
  CallLog log;
  /// Its threads that are waiting for a one-sided signal.
  std::uint64_t signal_waits;
  /// The board's `stalled_ns` from before the rank's latest wait. Only a watchdog keeps it up.
  std::uint64_t stalled_before_ns;
};

struct Page {
  /// First, so that a GPU can map it alone.
  alignas(4096) Board board;
  alignas(4096) std::uint64_t version;
  int size;
  std::uint64_t timeout_ns;
  FixedText<96> name;
  /// Makes the names of later handoffs unique.
  FixedText<40> token;
  /// One more than the rank whose failure counts, and than the one whose ballot does in each
  /// attempt. Each is set once, by compare-and-swap.
  std::uint64_t first_to_fail;
  std::array<std::uint64_t, shrink_attempts> deciders;
  std::array<Member, max_ranks> members;
};

/// Sets `word` to one more than `rank` if it is still zero. Returns the rank that it then names.
int elect(std::uint64_t& word, int rank);

std::vector<int> to_vector(RankSet ranks);
RankSet to_set(const std::vector<int>& ranks);

}  // namespace kingpost::detail
