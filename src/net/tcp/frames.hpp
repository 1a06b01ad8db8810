// What travels on a link. After the caller's Hello, each direction is a stream of numbered frames.
//
// A frame's header is always encrypted, with its number as the nonce. It holds the payload's nonce
// and MAC, so a payload can be sealed before its frame has a number, and opened straight into the
// receiver's buffer. Neither then holds up the link's other users.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "net/cipher.hpp"
#include "net/envelope.hpp"

namespace kingpost::detail::net {

/// The streams of a session's nonces.
enum NonceStream : std::uint8_t { hello_stream, header_stream, payload_stream };

/// How to reach a worker.
struct TcpAddress {
  Identity node;
  std::vector<std::string> hosts;
  std::uint16_t port = 0;
  std::uint64_t inbox = 0;
};
inline constexpr std::size_t host_limit = 32;

void fields(auto& codec, TcpAddress& address) {
  fields(codec, address.node);
  codec.length(address.hosts, host_limit);
  for (std::string& host : address.hosts) codec.words(host, 64);
  codec(address.port);
  codec(address.inbox);
}

struct Hello {
  PublicKey from;
  PublicKey to;
  /// Of no bytes, which only the two nodes can make.
  Mac mac;
};

enum class FrameKind : std::uint8_t {
  /// The first from the node that was called.
  welcome,
  message,
  /// The message with this ticket has been fetched.
  ack,
  /// The inbox that a message went to has closed.
  no_inbox,
  /// The last from a node that has got an altered frame.
  altered,
};

struct FrameHeader {
  FrameKind kind = FrameKind::message;
  std::array<std::uint8_t, 7> unused = {};
  std::uint64_t to_inbox = 0;
  std::uint64_t from_inbox = 0;
  /// A message with one is acknowledged.
  std::uint64_t ticket = 0;
  Envelope envelope = {};
  std::uint64_t payload_nonce = 0;
  Mac payload_mac = {};
};

struct SealedHeader {
  std::uint64_t number = 0;
  std::uint64_t payload_bytes = 0;
  std::array<std::byte, sizeof(FrameHeader)> header = {};
  Mac mac = {};
};
static_assert(std::has_unique_object_representations_v<SealedHeader>);

SealedHeader seal_header(const Session& session, std::uint64_t number, const FrameHeader& header,
                         std::size_t payload_bytes);

struct Frame {
  FrameHeader header = {};
  /// As it travelled.
  std::shared_ptr<std::byte[]> payload = nullptr;
  std::size_t bytes = 0;
};

/// Cuts a stream into frames whose headers are authentic, and in order.
class FrameReader {
 public:
  enum class Outcome : std::uint8_t {
    incomplete,
    frame,
    /// A copy of an earlier frame, which can be skipped.
    replayed,
    /// A frame was changed, forged or left out. Nothing can follow it.
    altered,
  };

  class Rooms {
   public:
    /// For the payload of a frame whose header is authentic.
    virtual std::shared_ptr<std::byte[]> room_for(const FrameHeader& header, std::size_t bytes) = 0;

   protected:
    ~Rooms() = default;
  };

  FrameReader(const Session& session, Rooms& rooms) : session_(&session), rooms_(&rooms) {}

  /// Where the next bytes belong. It is never empty.
  [[nodiscard]] std::span<std::byte> room();
  /// So many have been put there.
  Outcome advance(std::size_t bytes);
  /// The frame that has just been completed.
  Frame take() { return std::exchange(frame_, {}); }
  /// If the frame that is being read is for this inbox, it moves to a new room.
  void return_room(std::uint64_t inbox);

 private:
  const Session* session_;
  Rooms* rooms_;
  SealedHeader sealed_;
  Frame frame_;
  /// Of the header, and then of the payload.
  std::size_t bytes_read_ = 0;
  std::uint64_t next_number_ = 0;
};

}  // namespace kingpost::detail::net
