// Fabric and Worker, on a process's nodes. One node carries data and another control messages, so
// that the thread which serves the second is not woken by the first.
#include "net/fabric.hpp"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "base/codec.hpp"
#include "base/process_shared.hpp"
#include "base/text.hpp"
#include "kingpost/error.hpp"
#include "net/striped_worker.hpp"
#include "net/tcp/node.hpp"

namespace kingpost::detail::net {
namespace {

using State = Transfer::State;

constexpr std::size_t short_bytes = std::size_t{16} << 10;

/// A payload always follows its envelope. In a rendezvous the transfer is done only once the
/// receiver has fetched it, which bounds what the receiver holds just as well.
class TcpWorker final : public Worker {
 public:
  /// For data every payload is a claim, and is decrypted as it is fetched. Short ones are sent
  /// together, by the next `progress`.
  TcpWorker(std::shared_ptr<Node> node, Role role, bool encrypts)
      : node_(std::move(node)), inbox_(node_->open_inbox()), role_(role), encrypts_(encrypts) {}

  ~TcpWorker() override {
    node_->flush(unflushed_);
    node_->close(inbox_);
    for (const auto& [ticket, transfer] : unfetched_) transfer->state = State::broken;
  }

  [[nodiscard]] std::string address() const override { return encode(node_->address(inbox_)); }

  void introduce(std::vector<std::string> encoded, Listener& listener) override {
    listener_ = &listener;
    std::vector<TcpAddress> addresses;
    for (const std::string& each : encoded) {
      std::optional<TcpAddress> address = decode<TcpAddress>(each, 1);
      if (!address || address->hosts.empty()) throw Error("init: a rank's address is malformed");
      addresses.push_back(std::move(*address));
    }
    const std::vector<Link*> links = node_->introduce(inbox_, addresses, listener);
    for (std::size_t i = 0; i < links.size(); ++i) peers_.push_back({links[i], addresses[i].inbox});
  }

  void send(std::shared_ptr<Transfer> transfer, Protocol protocol) override {
    const Peer& peer = peers_[transfer->peer];
    if (peer.is_broken) {
      transfer->state = State::broken;
      return;
    }
    Outgoing outgoing = {header_to(peer, FrameKind::message),
                         {static_cast<const std::byte*>(transfer->data), transfer->bytes}};
    FrameHeader& header = outgoing.header;
    header.envelope = transfer->envelope;
    if (is_encrypted(*peer.link, transfer->bytes)) {
      outgoing.copy = node_->buffers().take(transfer->bytes);
      header.payload_nonce = peer.link->next_payload_nonce();
      header.payload_mac = peer.link->session.seal({header.payload_nonce, payload_stream}, {},
                                                   outgoing.payload, outgoing.copy.get());
      outgoing.payload = {outgoing.copy.get(), transfer->bytes};
    }
    if (protocol == Protocol::rendezvous) unfetched_[header.ticket = ++tickets_] = transfer;
    outgoing.may_wait = role_ == Role::data && transfer->bytes < short_bytes;
    if (outgoing.may_wait) unflushed_.push_back(peer.link);
    outgoing.transfer = std::move(transfer);
    node_->send(*peer.link, std::move(outgoing));
  }

  void fetch(void* claim, std::shared_ptr<Transfer> transfer) override {
    Notice& notice = *static_cast<Notice*>(claim);
    const bool is_handed_over = transfer->data == nullptr;
    if (is_handed_over) transfer->data = notice.frame.payload.get();
    const bool is_intact = open(notice, transfer->data);
    if (is_handed_over) {
      // The buffer may be the node's, and outlive this worker.
      transfer->owner =
          std::make_shared<std::pair<std::shared_ptr<Node>, Frame>>(node_, notice.frame);
    }
    if (is_intact) transfer->state = State::done;
    drop(claim);
  }

  [[nodiscard]] bool hands_over() const override { return true; }

  void drop(void* claim) override {
    const std::unique_ptr<Notice> notice(static_cast<Notice*>(claim));
    acknowledge(notice->frame.header);
  }

  /// What has yet to be sent still is, from a copy.
  void let_go(int peer) override { node_->let_go(*peers_[peer].link, inbox_, State::done); }

  [[nodiscard]] bool is_connected(int peer) const override {
    return node_->is_open(*peers_[peer].link);
  }

  bool progress() override {
    const bool has_sent = !unflushed_.empty();
    if (has_sent) node_->flush(unflushed_);
    unflushed_.clear();
    const bool has_moved = node_->poll(inbox_, notices_) || has_sent;
    for (Notice& notice : notices_) heed(notice);
    notices_.clear();
    return has_moved;
  }

  int arm() override { return inbox_.is_empty() ? node_->descriptor() : -1; }

 private:
  struct Peer {
    Link* link;
    std::uint64_t inbox;
    bool is_broken = false;
  };

  [[nodiscard]] bool is_encrypted(const Link& link, std::size_t bytes) const {
    return encrypts_ && bytes != 0 && !link.is_loopback();
  }

  [[nodiscard]] FrameHeader header_to(const Peer& peer, FrameKind kind) const {
    return {.kind = kind, .to_inbox = peer.inbox, .from_inbox = inbox_.number};
  }

  void acknowledge(const FrameHeader& message) {
    if (message.ticket == 0) return;
    const Peer& peer = peers_[message.envelope.source];
    FrameHeader ack = header_to(peer, FrameKind::ack);
    ack.ticket = message.ticket;
    node_->send(*peer.link, {ack});
    listener_->sent_ack(static_cast<int>(message.envelope.source));
  }

  /// Puts the payload at `to`, which may be where it is. Returns false if it was altered.
  bool open(const Notice& notice, void* to) {
    const Frame& frame = notice.frame;
    if (!is_encrypted(*notice.link, frame.bytes)) {
      if (frame.bytes != 0 && to != frame.payload.get())
        std::memcpy(to, frame.payload.get(), frame.bytes);
      return true;
    }
    if (notice.link->session.open({frame.header.payload_nonce, payload_stream},
                                  frame.header.payload_mac, {}, {frame.payload.get(), frame.bytes},
                                  to)) {
      return true;
    }
    node_->spoil(*notice.link);
    // The link may have ended since, for another reason.
    break_peers(notice.link, LinkEnd::altered);
    return false;
  }

  void heed(Notice& notice) {
    const FrameHeader& header = notice.frame.header;
    if (notice.kind == Notice::Kind::replay) {
      ++listener_->incidents().refused;
    } else if (notice.kind == Notice::Kind::no_descriptors) {
      listener_->incidents().lacks_descriptors = true;
    } else if (notice.kind == Notice::Kind::link_ended) {
      break_peers(notice.link, notice.end);
    } else if (header.kind == FrameKind::no_inbox) {
      break_peers(notice.link, LinkEnd::closed, header.from_inbox);
    } else if (header.kind == FrameKind::message) {
      receive(notice);
    } else if (const auto entry = unfetched_.find(header.ticket);
               entry != unfetched_.end() && is_from(notice, entry->second->peer)) {
      listener_->got_ack(entry->second->peer);
      unfetched_.extract(entry).mapped()->state = State::done;
    }
  }

  [[nodiscard]] bool is_from(const Notice& notice, std::size_t peer) const {
    return peers_[peer].link == notice.link && peers_[peer].inbox == notice.frame.header.from_inbox;
  }

  void receive(Notice& notice) {
    const FrameHeader header = notice.frame.header;
    const std::size_t bytes = notice.frame.bytes;
    if (!is_well_formed(header.envelope, bytes, static_cast<int>(peers_.size())) ||
        !is_from(notice, header.envelope.source)) {
      ++listener_->incidents().refused;
    } else if (role_ == Role::data) {
      void* const claim = new Notice(std::move(notice));
      if (!listener_->arrive({header.envelope, bytes, claim, true})) drop(claim);
    } else if (open(notice, notice.frame.payload.get())) {
      listener_->arrive({header.envelope, bytes, notice.frame.payload.get(), false});
      acknowledge(header);
    }
  }

  /// Those on the link, or only the one with this inbox.
  void break_peers(const Link* link, LinkEnd end, std::optional<std::uint64_t> inbox = {}) {
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      Peer& peer = peers_[rank];
      if (peer.link != link || inbox.value_or(peer.inbox) != peer.inbox) continue;
      if (end == LinkEnd::altered) listener_->incidents().note_altered(rank);
      if (std::exchange(peer.is_broken, true)) continue;
      node_->let_go(*peer.link, inbox_, State::broken);
      std::erase_if(unfetched_, [&](const auto& entry) {
        if (entry.second->peer == rank) entry.second->state = State::broken;
        return entry.second->peer == rank;
      });
      listener_->broke(rank, end == LinkEnd::closed);
    }
  }

  std::shared_ptr<Node> node_;
  Node::Inbox& inbox_;
  Role role_;
  bool encrypts_;
  Listener* listener_ = nullptr;
  std::vector<Peer> peers_;
  std::vector<Link*> unflushed_;
  std::vector<Notice> notices_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Transfer>> unfetched_;
  std::uint64_t tickets_ = 0;
};

class TcpFabric final : public Fabric {
 public:
  explicit TcpFabric(HostSettings settings) : settings_(std::move(settings)) {}

  std::unique_ptr<Worker> make_worker(Role role) override {
    if (role == Role::control) return make_stripe(role, 0);
    std::vector<Stripe> stripes;
    for (int index = 0; index <= settings_.tcp_threads.value_or(0); ++index) {
      stripes.push_back({make_stripe(role, index),
                         index == 0
                             ? nullptr
                             : process_shared<ProgressThread>(
                                   text("stripe ", index, " ", settings_.host), +"kingpost-tcp")});
    }
    return make_striped_worker(std::move(stripes));
  }

  [[nodiscard]] Transport transport() const override { return Transport::tcp; }

  [[nodiscard]] std::string describe() const override {
    std::string words = settings_.encrypts ? text("TCP, encrypted with ", name_of(best_cipher()))
                                           : "TCP, not encrypted";
    for (const Interface& interface : find_interfaces(settings_.interfaces))
      words += text("; ", interface.name, " ", interface.address);
    return words;
  }

 private:
  [[nodiscard]] std::unique_ptr<Worker> make_stripe(Role role, int index) const {
    // Ranks of one process that are labelled as different hosts do use sockets.
    const std::string name =
        text(static_cast<int>(role), " ", index, " ", settings_.interfaces, " ", settings_.host);
    // The control channel is the one to tell who has died.
    const auto node = process_shared<Node>(name, settings_.interfaces, role == Role::control);
    return std::make_unique<TcpWorker>(node, role, settings_.encrypts);
  }

  HostSettings settings_;
};

}  // namespace

std::unique_ptr<Fabric> open_tcp(const HostSettings& settings) {
  return std::make_unique<TcpFabric>(settings);
}

}  // namespace kingpost::detail::net
