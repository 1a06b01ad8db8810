// The one connection between two nodes. Either dials when it first has something to send.
//
// A caller sends a Hello and nothing else until it is welcomed. If both dial at once, the node with
// the lower key keeps its call, and the other takes that. A link that has ended is never made
// again, so no frame's number is used twice.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <optional>

#include "base/buffer_pool.hpp"
#include "base/deadline.hpp"
#include "net/tcp/frames.hpp"
#include "net/tcp/socket.hpp"
#include "net/worker.hpp"

namespace kingpost::detail::net {

enum class LinkEnd : std::uint8_t {
  /// By the other node's host, so that node is no more.
  closed,
  /// TCP has given up.
  lost,
  altered,
};

struct Outgoing {
  FrameHeader header = {};
  Bytes payload = {};
  /// Holds the payload, unless that is the transfer's own.
  std::shared_ptr<std::byte[]> copy = nullptr;
  /// If there is one, it is done once all is in the socket, unless the header has a ticket.
  std::shared_ptr<Transfer> transfer = nullptr;
  /// It may wait for `flush`, and then share a system call with others.
  bool may_wait = false;
  /// The link's own. Once a frame has its number, it must be sent.
  std::optional<SealedHeader> sealed = std::nullopt;
};

/// Its node's lock guards all of it but the session and the payloads' nonces.
class Link : Immovable {
 public:
  class Owner : public FrameReader::Rooms {
   public:
    virtual void deliver(Link& link, Frame frame) = 0;
    virtual void skip_replay(const Frame& frame) = 0;
    virtual void ended(Link& link) = 0;
    virtual void lacks_descriptors(const Link* link) = 0;

   protected:
    ~Owner() = default;
  };

  /// What it needs of its node.
  struct Home {
    Owner& owner;
    const KeyPair& keys;
    BufferPool& buffers;
    int epoll;
    /// Whether a peer whose addresses all refuse has closed, or may be behind a firewall for now.
    bool believes_refusals;
  };

  /// Its events carry `label`. The peer's hosts are tried in their order.
  Link(const Home& home, TcpAddress peer, std::uint64_t label);

  const Session session;
  std::uint64_t next_payload_nonce() { return payload_nonces_++; }
  /// Whether it leads to this very node, and needs no socket.
  [[nodiscard]] bool is_loopback() const { return peer_.node.key == home_.keys.identity().key; }

  [[nodiscard]] std::optional<LinkEnd> end() const { return end_; }
  [[nodiscard]] bool is_open() const { return state_ == State::open; }
  [[nodiscard]] bool is_dialling() const { return !end_ && !is_open() && !queue_.empty(); }

  void send(Outgoing outgoing);
  void flush() {
    if (!is_full_) write();
  }
  /// Copies what is yet to be sent from an inbox, and ends its transfers with `outcome`.
  void let_go(std::uint64_t inbox, Transfer::State outcome);
  /// For an inbox that has closed, whose memory a payload may be on its way into.
  void return_room(std::uint64_t inbox) { reader_.return_room(inbox); }
  /// Forgets what it has to send, unless a connection has been made.
  void stop_dialling();
  /// For an event of its socket, which may be stale.
  void serve();
  /// Has a dialling link try the next address, if it is time.
  void retry(Clock::time_point now);

  /// Whether it takes a call from its peer now. If not, that may change.
  [[nodiscard]] bool would_accept() const;
  void accept(Descriptor socket);
  /// Ends it for a frame that was altered, and tells the peer.
  void spoil();

 private:
  enum class State : std::uint8_t { idle, connecting, greeted, open };

  void dial();
  void greet();
  void fail_attempt(int error);
  void adopt(Descriptor socket);
  void write();
  /// Returns whether the socket took all that it was offered.
  bool write_some();
  void read();
  /// Returns whether to read on.
  bool heed(FrameReader::Outcome outcome);
  void finish(LinkEnd end);

  Home home_;
  TcpAddress peer_;
  std::uint64_t label_;
  State state_ = State::idle;
  std::optional<LinkEnd> end_;
  std::optional<WatchedSocket> socket_;

  std::size_t attempts_ = 0;
  /// The last so many attempts were refused.
  std::size_t refusals_ = 0;
  Clock::time_point retry_at_;

  /// A list, since an idle link then holds no memory for it.
  std::list<Outgoing> queue_;
  /// Of the first.
  std::size_t bytes_written_ = 0;
  /// An event will tell when the socket has room again.
  bool is_full_ = false;
  std::uint64_t frames_sealed_ = 0;
  /// What a write has met, which a read is then not told again.
  int write_error_ = 0;
  std::atomic<std::uint64_t> payload_nonces_ = 0;
  FrameReader reader_;
};

}  // namespace kingpost::detail::net
