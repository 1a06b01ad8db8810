#include "net/tcp/link.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "net/tcp/connection.hpp"

namespace kingpost::detail::net {
namespace {

using namespace std::chrono_literals;

/// An address that swallows calls is left for the next after so long.
constexpr auto connecting_time = 2500ms;
constexpr auto redial_pause = 100ms;
/// Short frames are read several at a time, and then copied. Long ones are read into their place.
constexpr std::size_t batch_bytes = 8192;
constexpr std::size_t frames_at_once = 16;

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

Link::Link(const Home& home, TcpAddress peer, std::uint64_t label)
    : session(home.keys.agree(peer.node)),
      home_(home),
      peer_(std::move(peer)),
      label_(label),
      reader_(session, home.owner) {}

void Link::dial() {
  const std::string& host = peer_.hosts[attempts_++ % peer_.hosts.size()];
  Descriptor socket = begin_connecting({host, peer_.port});
  if (!socket) {
    fail_attempt(errno);
    return;
  }
  adopt(std::move(socket));
  socket_->watch(EPOLLOUT);
  state_ = State::connecting;
  retry_at_ = Clock::now() + connecting_time;
}

void Link::greet() {
  const Hello hello = {home_.keys.identity().key, peer_.node.key,
                       session.seal({0, hello_stream}, {})};
  const ssize_t sent = ::send(socket_->get(), &hello, sizeof hello, MSG_NOSIGNAL);
  if (sent == sizeof hello) {
    socket_->watch(EPOLLIN);
    state_ = State::greeted;
  } else if (sent >= 0 || !would_block()) {
    fail_attempt(sent < 0 ? errno : 0);
  }
}

/// A host that cannot be reached is only late, so dialling goes on.
void Link::fail_attempt(int error) {
  socket_.reset();
  state_ = State::idle;
  reader_ = {session, home_.owner};
  if (error == EMFILE || error == ENFILE) home_.owner.lacks_descriptors(this);
  refusals_ = error == ECONNREFUSED && home_.believes_refusals ? refusals_ + 1 : 0;
  if (refusals_ == peer_.hosts.size()) finish(LinkEnd::closed);
  retry_at_ = Clock::now() + (attempts_ % peer_.hosts.size() == 0 ? redial_pause : 0ms);
}

void Link::retry(Clock::time_point now) {
  if (!is_dialling() || state_ == State::greeted || now < retry_at_) return;
  // The process may have been stopped since the connection was made.
  if (state_ == State::connecting) greet();
  if (state_ == State::connecting) fail_attempt(ETIMEDOUT);
  if (state_ == State::idle && !end_) dial();
}

bool Link::would_accept() const {
  return !end_ && !is_open() &&
         (state_ != State::greeted || peer_.node.key < home_.keys.identity().key);
}

void Link::accept(Descriptor socket) {
  adopt(std::move(socket));
  state_ = State::open;
  reader_ = {session, home_.owner};
  queue_.push_front({.header = {.kind = FrameKind::welcome}});
  write();
}

void Link::adopt(Descriptor socket) {
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  socket_.emplace(std::move(socket), home_.epoll, label_);
}

void Link::serve() {
  if (!socket_) return;
  if (state_ == State::connecting) {
    greet();
    return;
  }
  read();
  write();
}

void Link::send(Outgoing outgoing) {
  if (end_) {
    if (outgoing.transfer) outgoing.transfer->state = Transfer::State::broken;
    return;
  }
  if (!queue_.emplace_back(std::move(outgoing)).may_wait) flush();
  if (!is_open()) retry(Clock::now());
}

void Link::write() {
  if (!socket_ || !is_open()) return;
  while (!queue_.empty() && write_error_ == 0 && write_some()) {
  }
  is_full_ = !queue_.empty();
  socket_->watch(is_full_ ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

bool Link::write_some() {
  std::array<iovec, 2 * frames_at_once> parts;
  msghdr message = {};
  message.msg_iov = parts.data();
  std::size_t offered = 0;
  std::size_t to_skip = bytes_written_;
  for (auto next = queue_.begin();
       next != queue_.end() && message.msg_iovlen < parts.size() && offered < payload_limit;
       ++next) {
    if (!next->sealed)
      next->sealed = seal_header(session, frames_sealed_++, next->header, next->payload.size());
    for (const Bytes whole : {bytes_of(*next->sealed), next->payload}) {
      const Bytes rest = whole.subspan(std::min(to_skip, whole.size()));
      to_skip -= whole.size() - rest.size();
      parts[message.msg_iovlen++] = {const_cast<std::byte*>(rest.data()), rest.size()};
      offered += rest.size();
    }
  }
  const ssize_t sent = sendmsg(socket_->get(), &message, MSG_NOSIGNAL);
  if (sent < 0) {
    // What the peer sent before its end is still to be read, and the read then ends the link.
    if (!would_block()) write_error_ = errno;
    return false;
  }
  for (bytes_written_ += sent; !queue_.empty(); queue_.pop_front()) {
    const Outgoing& first = queue_.front();
    const std::size_t bytes = sizeof(SealedHeader) + first.payload.size();
    if (bytes_written_ < bytes) break;
    bytes_written_ -= bytes;
    if (first.transfer && first.header.ticket == 0) first.transfer->state = Transfer::State::done;
  }
  return static_cast<std::size_t>(sent) == offered;
}

void Link::read() {
  std::array<std::byte, batch_bytes> batch;
  for (bool reads_on = true; reads_on;) {
    const bool is_batch = end_ || reader_.room().size() < batch.size();
    const std::span<std::byte> room = is_batch ? batch : reader_.room();
    const ssize_t count = recv(socket_->get(), room.data(), room.size(), 0);
    if (count < 0 && would_block() && write_error_ == 0) return;
    if (count <= 0) {
      const int error = write_error_ != 0 ? write_error_ : count == 0 ? EPIPE : errno;
      if (!is_open()) {
        fail_attempt(0);
        return;
      }
      socket_.reset();
      finish(error == EPIPE || error == ECONNRESET ? LinkEnd::closed : LinkEnd::lost);
      return;
    }
    if (end_) return;
    if (!is_batch) {
      heed(reader_.advance(count));
      return;
    }
    for (Bytes rest = room.first(count); !rest.empty();) {
      const std::span<std::byte> place = reader_.room();
      const std::size_t bytes = std::min(rest.size(), place.size());
      std::memcpy(place.data(), rest.data(), bytes);
      rest = rest.subspan(bytes);
      if (!heed(reader_.advance(bytes))) return;
    }
    // Only for the rest of a long frame, so that each is used while it is in the cache.
    reads_on = count == std::ssize(batch) && reader_.room().size() >= batch.size();
  }
}

bool Link::heed(FrameReader::Outcome outcome) {
  if (outcome == FrameReader::Outcome::incomplete) return true;
  Frame frame = reader_.take();
  if (outcome == FrameReader::Outcome::altered) {
    // Before a welcome, it may be some other program that answers at this address.
    is_open() ? spoil() : fail_attempt(0);
    return false;
  }
  state_ = State::open;
  if (outcome == FrameReader::Outcome::replayed) {
    home_.owner.skip_replay(frame);
  } else if (frame.header.kind == FrameKind::altered) {
    socket_.reset();
    finish(LinkEnd::altered);
    return false;
  } else if (frame.header.kind != FrameKind::welcome) {
    home_.owner.deliver(*this, std::move(frame));
  }
  return true;
}

void Link::spoil() {
  if (end_) return;
  // The socket stays until the peer closes it, or that would take this node for dead.
  finish(LinkEnd::altered);
  queue_.push_back({.header = {.kind = FrameKind::altered}});
  write();
}

void Link::stop_dialling() {
  if (!is_dialling() || state_ == State::greeted) return;
  queue_.clear();
  socket_.reset();
  state_ = State::idle;
}

void Link::let_go(std::uint64_t inbox, Transfer::State outcome) {
  for (Outgoing& outgoing : queue_) {
    if (!outgoing.transfer || outgoing.header.from_inbox != inbox) continue;
    if (!outgoing.copy && !outgoing.payload.empty()) {
      outgoing.copy = home_.buffers.take(outgoing.payload.size());
      std::ranges::copy(outgoing.payload, outgoing.copy.get());
      outgoing.payload = {outgoing.copy.get(), outgoing.payload.size()};
    }
    std::exchange(outgoing.transfer, nullptr)->state = outcome;
  }
}

void Link::finish(LinkEnd end) {
  if (end_) return;
  end_ = end;
  for (; !queue_.empty() && !(socket_ && queue_.back().sealed); queue_.pop_back()) {
    if (queue_.back().transfer) queue_.back().transfer->state = Transfer::State::broken;
  }
  for (const Outgoing& kept : queue_) let_go(kept.header.from_inbox, Transfer::State::broken);
  home_.owner.ended(*this);
}

}  // namespace kingpost::detail::net
