#include "net/tcp/frames.hpp"

#include <algorithm>

namespace kingpost::detail::net {

SealedHeader seal_header(const Session& session, std::uint64_t number, const FrameHeader& header,
                         std::size_t payload_bytes) {
  SealedHeader sealed = {number, payload_bytes};
  sealed.mac = session.seal({number, header_stream}, bytes_of(sealed.payload_bytes),
                            bytes_of(header), sealed.header.data());
  return sealed;
}

std::span<std::byte> FrameReader::room() {
  if (bytes_read_ < sizeof sealed_)
    return std::as_writable_bytes(std::span(&sealed_, 1)).subspan(bytes_read_);
  return std::span(frame_.payload.get(), frame_.bytes).subspan(bytes_read_ - sizeof sealed_);
}

void FrameReader::return_room(std::uint64_t inbox) {
  if (!frame_.payload || frame_.header.to_inbox != inbox) return;
  const std::shared_ptr<std::byte[]> old =
      std::exchange(frame_.payload, rooms_->room_for(frame_.header, frame_.bytes));
  std::copy_n(old.get(), bytes_read_ - sizeof sealed_, frame_.payload.get());
}

FrameReader::Outcome FrameReader::advance(std::size_t bytes) {
  bytes_read_ += bytes;
  if (bytes_read_ < sizeof sealed_) return Outcome::incomplete;
  if (bytes_read_ == sizeof sealed_) {
    if (!session_->open({sealed_.number, header_stream}, sealed_.mac,
                        bytes_of(sealed_.payload_bytes), sealed_.header, &frame_.header) ||
        sealed_.payload_bytes > payload_limit || sealed_.number > next_number_) {
      bytes_read_ = 0;
      return Outcome::altered;
    }
    frame_.bytes = sealed_.payload_bytes;
    if (frame_.bytes != 0) frame_.payload = rooms_->room_for(frame_.header, frame_.bytes);
  }
  if (bytes_read_ < sizeof sealed_ + frame_.bytes) return Outcome::incomplete;
  bytes_read_ = 0;
  if (sealed_.number < next_number_) return Outcome::replayed;
  ++next_number_;
  return Outcome::frame;
}

}  // namespace kingpost::detail::net
