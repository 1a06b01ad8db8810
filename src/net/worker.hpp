// Messages between the ranks of a communicator, whatever the transport.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "base/immovable.hpp"
#include "net/envelope.hpp"

namespace kingpost::detail::net {

/// One message on its way out or in.
struct Transfer {
  enum class State : std::uint8_t {
    open,
    done,
    /// The connection failed.
    broken,
    /// What arrived is not what was expected.
    unlike,
  };

  /// Another communicator's thread may end it, since they share connections.
  std::atomic<State> state = State::open;
  int peer = 0;
  Envelope envelope;
  /// If it is `unlike`: the words that arrived.
  decltype(Envelope::words) unexpected = {};
  void* data = nullptr;
  std::size_t bytes = 0;
  /// Keeps `data` alive, if the sender does not, or if the worker has handed over its own buffer.
  std::shared_ptr<const void> owner;
};

enum class Protocol : std::uint8_t {
  /// The payload follows the envelope at once.
  eager,
  /// The transfer is not done until the receiver has asked for it.
  rendezvous,
  either,
};

struct Incoming {
  /// It is well formed, and does come from its source.
  Envelope envelope;
  std::size_t bytes = 0;
  /// The payload, during `arrive` only. Or a claim on it, for `fetch`.
  void* data = nullptr;
  bool is_claim = false;
};

/// What has gone wrong on a channel. Any thread may read it.
struct Incidents {
  /// Messages that were forged, replayed, altered or against the rules.
  std::atomic<std::uint64_t> refused = 0;
  /// The first peer whose connection has ended because a message on it was altered, or -1.
  std::atomic<int> altered_peer = -1;
  std::atomic<bool> lacks_descriptors = false;

  void note_altered(int peer) {
    if (altered_peer >= 0) return;
    ++refused;
    altered_peer = peer;
  }
};

/// One thread at a time may use a worker. It calls its listener from `progress`.
class Worker : Immovable {
 public:
  class Listener {
   public:
    /// Returns whether it took a claim.
    virtual bool arrive(const Incoming& incoming) = 0;
    /// `has_closed` if it is certain that the peer's worker is no more.
    virtual void broke(int peer, bool has_closed) = 0;
    /// For a transport that ends a rendezvous with a message of its own.
    virtual void sent_ack(int /*peer*/) {}
    virtual void got_ack(int /*peer*/) {}
    /// From any thread: `progress` has work that the descriptor of `arm` does not show.
    virtual void has_work() {}
    /// From any thread: room for a payload that is about to arrive, or null for any.
    virtual std::shared_ptr<std::byte[]> room_for(std::size_t /*bytes*/) { return nullptr; }
    virtual Incidents& incidents() = 0;

   protected:
    ~Listener() = default;
  };

  /// Drops whatever is under way. Afterwards no buffer of any transfer is touched.
  virtual ~Worker() = default;

  [[nodiscard]] virtual std::string address() const = 0;
  /// Gives it every rank's address. It connects to one when it first sends there.
  virtual void introduce(std::vector<std::string> addresses, Listener& listener) = 0;

  virtual void send(std::shared_ptr<Transfer> transfer, Protocol protocol) = 0;
  virtual void fetch(void* claim, std::shared_ptr<Transfer> transfer) = 0;
  /// Whether a fetch without `data` leaves the payload where it arrived, which spares a copy.
  [[nodiscard]] virtual bool hands_over() const { return false; }
  virtual void drop(void* claim) = 0;
  /// No buffer of a transfer to the peer is read any more. That may break the connection for good.
  virtual void let_go(int peer) = 0;
  /// Whether a message to the peer is known to need no new connection.
  [[nodiscard]] virtual bool is_connected(int /*peer*/) const { return false; }
  /// Returns whether anything happened.
  virtual bool progress() = 0;
  /// Like `progress`, but it first waits for what the worker's own threads have been given.
  virtual void settle() {}
  /// A descriptor that becomes readable when `progress` has work, or -1 if it has some now.
  virtual int arm() = 0;
};

}  // namespace kingpost::detail::net
