#include "net/tcp/node.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "net/tcp/connection.hpp"

namespace kingpost::detail::net {
namespace {

/// A link's label is its index. The listener has this one, and callers have those above it.
constexpr std::uint64_t listener_label = std::uint64_t{1} << 32;
/// Callers that are not yet known hold no more descriptors. A node of the job dials again.
constexpr std::size_t caller_limit = 64;
/// A shorter lack of descriptors may be the program's own, and pass.
constexpr std::chrono::seconds starving_time(2);
constexpr std::chrono::milliseconds retry_period(5);

}  // namespace

Node::Node(const std::string& interfaces, bool believes_refusals)
    : interfaces_(find_interfaces(interfaces)),
      believes_refusals_(believes_refusals),
      epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) throw_system_error("make an epoll set");
  HostPort place = {interfaces_.front().address, 0};
  listener_.emplace(listen_at(place, interfaces_.size() == 1), epoll_.get(), listener_label);
  port_ = place.port;
}

Node::Inbox& Node::open_inbox() {
  const std::scoped_lock lock(mutex_);
  ++inboxes_opened_;
  return inboxes_.try_emplace(inboxes_opened_, inboxes_opened_).first->second;
}

TcpAddress Node::address(const Inbox& inbox) const {
  TcpAddress address = {keys_.identity(), {}, port_, inbox.number};
  for (const Interface& interface : interfaces_) {
    if (address.hosts.size() < host_limit) address.hosts.push_back(interface.address);
  }
  return address;
}

std::vector<Link*> Node::introduce(Inbox& inbox, std::span<const TcpAddress> peers,
                                   Worker::Listener& listener) {
  const std::scoped_lock lock(mutex_);
  std::vector<Link*> links;
  for (TcpAddress peer : peers) {
    const PublicKey key = peer.node.key;
    if (!link_to_.contains(key)) {
      order_by_nearness(peer.hosts, interfaces_);
      const Link::Home home = {*this, keys_, buffers_, epoll_.get(), believes_refusals_};
      link_to_[key] = &links_.emplace_back(home, std::move(peer), links_.size());
    }
    Link* const link = links.emplace_back(link_to_[key]);
    if (const auto end = link->end()) post(inbox, {Notice::Kind::link_ended, link, {}, *end});
  }
  inbox.links_ = {links.begin(), links.end()};
  inbox.listener_ = &listener;
  std::erase_if(callers_, [this](Caller& caller) { return admit(caller); });
  return links;
}

void Node::close(Inbox& inbox) {
  const std::scoped_lock lock(mutex_);
  const auto entry = inboxes_.extract(inbox.number);
  for (Link& link : links_) link.return_room(inbox.number);
  for (Link* const link : inbox.links_) {
    link->let_go(inbox.number, Transfer::State::broken);
    const auto needs_it = [&](const auto& other) { return other.second.links_.contains(link); };
    if (std::ranges::none_of(inboxes_, needs_it)) link->stop_dialling();
  }
}

void Node::send(Link& link, Outgoing outgoing) {
  const std::scoped_lock lock(mutex_);
  if (!link.is_loopback()) {
    link.send(std::move(outgoing));
    if (link.is_dialling()) is_unsettled_ = true;
    return;
  }
  Frame frame = {outgoing.header, nullptr, outgoing.payload.size()};
  if (frame.bytes != 0) frame.payload = buffers_.take(frame.bytes);
  std::ranges::copy(outgoing.payload, frame.payload.get());
  if (outgoing.transfer && frame.header.ticket == 0)
    outgoing.transfer->state = Transfer::State::done;
  deliver(link, std::move(frame));
}

void Node::flush(std::span<Link* const> links) {
  const std::scoped_lock lock(mutex_);
  for (Link* const link : links) link->flush();
}

void Node::let_go(Link& link, const Inbox& inbox, Transfer::State outcome) {
  const std::scoped_lock lock(mutex_);
  link.let_go(inbox.number, outcome);
}

void Node::spoil(Link& link) {
  const std::scoped_lock lock(mutex_);
  link.spoil();
}

bool Node::is_open(const Link& link) {
  const std::scoped_lock lock(mutex_);
  return link.is_open();
}

bool Node::poll(Inbox& inbox, std::vector<Notice>& notices) {
  // Without the lock, so that a thread that spins here does not keep it from one that sends.
  std::array<epoll_event, 16> events;
  const int ready = std::max(epoll_wait(epoll_.get(), events.data(), events.size(), 0), 0);
  if (ready == 0 && inbox.is_empty() && !is_unsettled_) return false;
  const std::scoped_lock lock(mutex_);
  polled_ = &inbox;
  for (const epoll_event& event : std::span(events).first(ready)) serve(event.data.u64);
  if (is_unsettled_) retry();
  polled_ = nullptr;
  notices.swap(inbox.notices_);
  inbox.is_empty_ = true;
  return !notices.empty();
}

void Node::serve(std::uint64_t label) {
  if (label < listener_label) {
    links_[label].serve();
  } else if (label == listener_label) {
    accept_callers();
  } else if (const auto caller = std::ranges::find(callers_, label, &Caller::label);
             caller != callers_.end() && hear(*caller)) {
    callers_.erase(caller);
  }
}

void Node::retry() {
  const Clock::time_point now = Clock::now();
  if (now < retry_at_) return;
  retry_at_ = now + retry_period;
  listener_->watch(EPOLLIN);
  // A call that had to wait for this node's own is taken if that has failed.
  std::erase_if(callers_, [this](Caller& caller) { return admit(caller); });
  for (Link& link : links_) link.retry(now);
  is_unsettled_ = std::ranges::any_of(links_, &Link::is_dialling);
}

void Node::accept_callers() {
  Descriptor socket(accept4(listener_->get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (socket) {
    callers_.emplace_back(std::move(socket), epoll_.get(), listener_label + ++callers_seen_);
    if (hear(callers_.back())) callers_.pop_back();
    if (callers_.size() > caller_limit) callers_.pop_front();
  } else if (errno == EMFILE || errno == ENFILE) {
    // The listener would otherwise be ready all the time.
    listener_->watch(0);
    is_unsettled_ = true;
    lacks_descriptors(nullptr);
  }
}

bool Node::hear(Caller& caller) {
  // One byte more than a Hello, after which a node of the job says nothing until it is welcomed.
  std::array<std::byte, sizeof(Hello) + 1> bytes;
  const std::size_t missing = sizeof(Hello) - caller.bytes_read;
  const ssize_t count = recv(caller.socket.get(), bytes.data(), missing + 1, 0);
  if (count < 0) return errno != EAGAIN && errno != EINTR;
  if (count == 0 || static_cast<std::size_t>(count) > missing) return true;
  std::memcpy(reinterpret_cast<std::byte*>(&caller.hello) + caller.bytes_read, bytes.data(), count);
  caller.bytes_read += count;
  return admit(caller);
}

bool Node::admit(Caller& caller) {
  if (caller.bytes_read < sizeof(Hello)) return false;
  if (caller.hello.to != keys_.identity().key) return true;
  const auto entry = link_to_.find(caller.hello.from);
  if (entry == link_to_.end()) return false;
  Link& link = *entry->second;
  if (link.end() || !link.session.open({0, hello_stream}, caller.hello.mac, {})) return true;
  // A call that lost to this node's own is left for the caller to close.
  if (!link.would_accept()) return false;
  link.accept(caller.socket.release());
  return true;
}

void Node::post(Inbox& inbox, Notice notice) {
  inbox.notices_.push_back(std::move(notice));
  if (inbox.is_empty_.exchange(false) && &inbox != polled_ && inbox.listener_ != nullptr) {
    inbox.listener_->has_work();
  }
}

void Node::deliver(Link& link, Frame frame) {
  const FrameHeader& header = frame.header;
  if (const auto entry = inboxes_.find(header.to_inbox); entry != inboxes_.end()) {
    post(entry->second, {Notice::Kind::frame, &link, std::move(frame)});
    return;
  }
  if (header.kind != FrameKind::message) return;
  const FrameHeader answer = {
      .kind = FrameKind::no_inbox, .to_inbox = header.from_inbox, .from_inbox = header.to_inbox};
  link.is_loopback() ? deliver(link, {answer}) : link.send({answer});
}

std::shared_ptr<std::byte[]> Node::room_for(const FrameHeader& header, std::size_t bytes) {
  std::shared_ptr<std::byte[]> room;
  if (const auto entry = inboxes_.find(header.to_inbox);
      entry != inboxes_.end() && entry->second.listener_ != nullptr) {
    room = entry->second.listener_->room_for(bytes);
  }
  return room ? room : buffers_.take(bytes);
}

void Node::skip_replay(const Frame& frame) {
  if (const auto entry = inboxes_.find(frame.header.to_inbox); entry != inboxes_.end())
    post(entry->second, {Notice::Kind::replay});
}

void Node::ended(Link& link) {
  is_retired_ = true;
  const LinkEnd end = link.end().value_or(LinkEnd::lost);
  for (auto& [number, inbox] : inboxes_) post(inbox, {Notice::Kind::link_ended, &link, {}, end});
}

void Node::lacks_descriptors(const Link* link) {
  if (!callers_.empty()) {
    callers_.pop_front();
    return;
  }
  const Clock::time_point now = Clock::now();
  if (now - std::exchange(last_starved_, now) > starving_time) starved_since_ = now;
  if (now - starved_since_ < starving_time) return;
  const auto may_be_it = [&](const Link* each) {
    return link != nullptr ? each == link : !each->is_open() && !each->is_loopback();
  };
  for (auto& [number, inbox] : inboxes_) {
    if (std::ranges::any_of(inbox.links_, may_be_it)) post(inbox, {Notice::Kind::no_descriptors});
  }
}

}  // namespace kingpost::detail::net
