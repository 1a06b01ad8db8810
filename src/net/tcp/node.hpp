// A process's end of the TCP transport: a key pair, a listener, and a link to each other node. All
// communicators share it, and each has an inbox. Whoever polls it reads for all of them.
#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "net/tcp/interfaces.hpp"
#include "net/tcp/link.hpp"

namespace kingpost::detail::net {

/// What an inbox holds.
struct Notice {
  enum class Kind : std::uint8_t { frame, replay, link_ended, no_descriptors };

  Kind kind = Kind::frame;
  Link* link = nullptr;
  Frame frame = {};
  LinkEnd end = LinkEnd::closed;
};

/// Any thread may call any function. An inbox is for one thread at a time.
class Node final : private Link::Owner, Immovable {
 public:
  class Inbox : Immovable {
    friend Node;

   public:
    explicit Inbox(std::uint64_t own_number) : number(own_number) {}

    const std::uint64_t number;
    [[nodiscard]] bool is_empty() const { return is_empty_; }

   private:
    std::vector<Notice> notices_;
    std::atomic<bool> is_empty_ = true;
    Worker::Listener* listener_ = nullptr;
    std::set<Link*> links_;
  };

  /// Takes the names of the interfaces, for `find_interfaces`, and what `Link::Home` says of
  /// refusals.
  Node(const std::string& interfaces, bool believes_refusals);

  /// Whether a link has ended, so that a new communicator might not reach all its ranks from here.
  [[nodiscard]] bool is_retired() const { return is_retired_; }
  /// It can be read whenever `poll` has work.
  [[nodiscard]] int descriptor() const { return epoll_.get(); }
  [[nodiscard]] BufferPool& buffers() { return buffers_; }

  Inbox& open_inbox();
  [[nodiscard]] TcpAddress address(const Inbox& inbox) const;
  /// Gives each peer's link, which lives as long as the node. Only nodes that have been introduced
  /// are listened to. Under the node's lock the listener is asked for room, and told when another's
  /// poll fills the inbox.
  std::vector<Link*> introduce(Inbox& inbox, std::span<const TcpAddress> peers,
                               Worker::Listener& listener);
  /// Afterwards no buffer of its transfers is read.
  void close(Inbox& inbox);

  void send(Link& link, Outgoing outgoing);
  void flush(std::span<Link* const> links);
  void let_go(Link& link, const Inbox& inbox, Transfer::State outcome);
  void spoil(Link& link);
  bool is_open(const Link& link);
  /// Serves the sockets that are ready, and swaps what the inbox holds into the empty `notices`.
  /// Returns whether there are any: other inboxes' traffic is no progress of this one's.
  bool poll(Inbox& inbox, std::vector<Notice>& notices);

 private:
  /// A connection that is not yet a link's.
  struct Caller {
    Caller(Descriptor descriptor, int epoll, std::uint64_t own_label)
        : socket(std::move(descriptor), epoll, own_label), label(own_label) {}

    WatchedSocket socket;
    std::uint64_t label;
    Hello hello = {};
    std::size_t bytes_read = 0;
  };

  void deliver(Link& link, Frame frame) override;
  std::shared_ptr<std::byte[]> room_for(const FrameHeader& header, std::size_t bytes) override;
  void skip_replay(const Frame& frame) override;
  void ended(Link& link) override;
  /// Without a link, it is for a caller.
  void lacks_descriptors(const Link* link) override;

  void post(Inbox& inbox, Notice notice);
  void serve(std::uint64_t label);
  void accept_callers();
  /// These two return whether the caller has been dealt with.
  bool hear(Caller& caller);
  bool admit(Caller& caller);
  void retry();

  const KeyPair keys_;
  const std::vector<Interface> interfaces_;
  const bool believes_refusals_;
  BufferPool buffers_;
  Descriptor epoll_;
  std::uint16_t port_ = 0;
  std::optional<WatchedSocket> listener_;
  std::atomic<bool> is_retired_ = false;
  /// Whether `retry` may have work.
  std::atomic<bool> is_unsettled_ = false;

  std::mutex mutex_;
  std::deque<Link> links_;
  std::map<PublicKey, Link*> link_to_;
  std::list<Caller> callers_;
  std::uint64_t callers_seen_ = 0;
  std::map<std::uint64_t, Inbox> inboxes_;
  std::uint64_t inboxes_opened_ = 0;
  /// The inbox whose owner is polling, and needs no waking.
  const Inbox* polled_ = nullptr;
  Clock::time_point retry_at_;
  /// When descriptors began to lack, and when one last did.
  Clock::time_point starved_since_;
  Clock::time_point last_starved_;
};

}  // namespace kingpost::detail::net
