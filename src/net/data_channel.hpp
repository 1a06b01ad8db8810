// The data channel carries the data of calls. Between two ranks each lane is an ordered stream of
// pieces, and the n-th receive takes the n-th send.
//
// Whoever runs a call drives it, so a CPU call involves no second thread. The caller holds `mutex`.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/fixed_buffers.hpp"
#include "base/immovable.hpp"
#include "net/worker.hpp"

namespace kingpost::detail::net {

/// What both ends of a piece must agree on, beside its size.
struct Tag {
  /// The collective's number and a digest of its fingerprint. Both are 0 in a send or receive.
  std::uint64_t epoch = 0;
  std::uint64_t digest = 0;
  /// The whole message that the piece is from.
  std::uint64_t count = 0;
  DataType type = DataType::bits8;
  /// The piece's size if it may arrive shorter, because it is packed. Otherwise 0.
  std::uint64_t plain_bytes = 0;

  [[nodiscard]] std::array<std::uint64_t, 5> words() const {
    return {epoch, digest, count, static_cast<std::uint64_t>(type), plain_bytes};
  }
  static Tag of(const std::array<std::uint64_t, 5>& words) {
    return {words[0], words[1], words[2], static_cast<DataType>(words[3]), words[4]};
  }
};

/// A shorter piece is as soon copied.
inline constexpr std::size_t least_handed_over_bytes = std::size_t{32} << 10;

class DataChannel final : private Worker::Listener, Immovable {
 public:
  /// With `has_rdma`, UCX decides which pieces take a rendezvous.
  DataChannel(std::unique_ptr<Worker> worker, std::vector<std::string> addresses,
              std::vector<int> host_of, int rank, bool has_rdma);
  ~DataChannel() { shut(); }

  std::mutex mutex;

  /// A send may wait for its receive. One to or from GPU memory must be `direct` at both ends.
  std::shared_ptr<Transfer> send(int peer, int lane, const Tag& label, const void* data,
                                 std::size_t bytes, bool direct);
  std::shared_ptr<Transfer> receive(int peer, int lane, const Tag& label, void* data,
                                    std::size_t bytes, bool direct);
  /// Whether a receive may come without `data`, and then gets the buffer that its piece arrived in.
  [[nodiscard]] bool hands_over() const { return worker_ && worker_->hands_over(); }
  /// Long pieces arrive in these while there are any. Their memory must last until `shut`.
  void receive_into(FixedBuffers buffers);
  bool progress() { return worker_ && worker_->progress(); }
  /// Ends the transfers that need nothing more of a peer, and brings the counts of pieces up to
  /// date.
  void settle() {
    if (worker_) worker_->settle();
  }

  /// Names the collective that begins, so that pieces of another with its number are noticed.
  void begin(std::uint64_t epoch, std::uint64_t digest);
  /// The rank that sent such a piece.
  [[nodiscard]] std::optional<int> mismatched_peer() const { return mismatched_peer_; }
  [[nodiscard]] std::uint64_t pieces_sent(int peer) const { return peers_[peer].pieces_sent; }
  [[nodiscard]] std::uint64_t pieces_arrived(int peer) const { return peers_[peer].pieces_arrived; }

  /// Ends all traffic for good. No buffer is touched afterwards.
  void shut();
  [[nodiscard]] bool is_shut() const { return !worker_; }

  // Any thread may call these.

  /// To other hosts, with envelopes.
  [[nodiscard]] std::uint64_t bytes_sent() const { return bytes_sent_; }
  [[nodiscard]] const Incidents& incidents() const { return incidents_; }

 private:
  struct Lane {
    std::uint64_t sends = 0;
    std::uint64_t receives = 0;
    /// What has been sent since the receiver last had to be there.
    std::size_t eager_bytes = 0;
  };

  struct Peer {
    std::array<Lane, lane_count> lanes;
    std::uint64_t pieces_sent = 0;
    std::uint64_t pieces_arrived = 0;
  };

  /// A piece that came before its receive.
  struct Early {
    Envelope envelope;
    std::size_t bytes = 0;
    void* claim = nullptr;
    std::vector<char> copy;
  };

  struct Posted {
    std::shared_ptr<Transfer> transfer;
    bool direct;
  };

  Incidents& incidents() override { return incidents_; }
  std::shared_ptr<std::byte[]> room_for(std::size_t bytes) override;
  bool arrive(const Incoming& incoming) override;
  /// Its transfers tell of that.
  void broke(int /*peer*/, bool /*has_closed*/) override {}
  /// They count as pieces, or a goodbye could overtake the one that ends a send.
  void sent_ack(int peer) override { ++peers_[peer].pieces_sent; }
  void got_ack(int peer) override { ++peers_[peer].pieces_arrived; }
  void compare(const Envelope& envelope);
  /// Returns whether it took the claim.
  bool deliver(const Posted& posted, const Incoming& incoming);

  Incidents incidents_;
  /// Guards the next, for the worker's threads.
  std::mutex rooms_mutex_;
  FixedBuffers rooms_;
  std::unique_ptr<Worker> worker_;
  std::vector<int> host_of_;
  int rank_;
  bool has_rdma_;
  std::vector<Peer> peers_;
  std::unordered_map<std::uint64_t, Posted> posted_;
  std::unordered_map<std::uint64_t, Early> early_;
  /// Buffers of early pieces, whose pages are mapped already.
  std::vector<std::vector<char>> spare_;
  Tag current_;
  std::optional<int> mismatched_peer_;
  std::atomic<std::uint64_t> bytes_sent_ = 0;
};

}  // namespace kingpost::detail::net
