#include "net/tcp/frames.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

namespace kingpost::detail::net {
namespace {

struct Heap final : FrameReader::Rooms {
  std::shared_ptr<std::byte[]> room_for(const FrameHeader& /*header*/, std::size_t bytes) override {
    return std::make_shared<std::byte[]>(bytes);
  }
};

using Events = std::vector<std::string>;

Session session() { return {best_cipher(), {}, {}}; }

std::string frame(std::uint64_t number, const std::string& payload, std::size_t claimed_bytes) {
  const SealedHeader sealed = seal_header(session(), number, {.ticket = number}, claimed_bytes);
  return std::string(reinterpret_cast<const char*>(&sealed), sizeof sealed) + payload;
}

std::string frame(std::uint64_t number, const std::string& payload) {
  return frame(number, payload, payload.size());
}

Events read(std::string_view stream, std::size_t at_a_time = 1000) {
  const Session keys = session();
  Heap heap;
  FrameReader reader(keys, heap);
  Events events;
  while (!stream.empty()) {
    const std::span<std::byte> room = reader.room();
    const std::size_t bytes =
        stream.copy(reinterpret_cast<char*>(room.data()), std::min(room.size(), at_a_time));
    stream.remove_prefix(bytes);
    const FrameReader::Outcome outcome = reader.advance(bytes);
    if (outcome == FrameReader::Outcome::incomplete) continue;
    const Frame got = reader.take();
    if (outcome == FrameReader::Outcome::altered) {
      events.emplace_back("altered");
      break;
    }
    const std::string_view payload(reinterpret_cast<const char*>(got.payload.get()), got.bytes);
    events.push_back(outcome == FrameReader::Outcome::replayed
                         ? "replayed"
                         : std::to_string(got.header.ticket) + std::string(payload));
  }
  return events;
}

TEST(FrameReader, GivesTheSameFramesHoweverTheStreamIsCut) {
  const std::string stream = frame(0, "first") + frame(1, "") + frame(2, "third");
  for (std::size_t at_a_time = 1; at_a_time <= stream.size(); ++at_a_time)
    EXPECT_EQ(read(stream, at_a_time), (Events{"0first", "1", "2third"}));
}

TEST(FrameReader, KeepsWhatItHasReadWhenItReturnsARoom) {
  const Session keys = session();
  Heap heap;
  FrameReader reader(keys, heap);
  const std::string stream = frame(0, "abcdef");
  for (std::size_t at = 0; at < stream.size(); ++at) {
    const std::byte* const before = reader.room().data();
    reader.return_room(1);
    EXPECT_EQ(reader.room().data(), before);
    reader.return_room(0);
    EXPECT_EQ(reader.room().data() != before, at >= sizeof(SealedHeader));
    reader.room()[0] = static_cast<std::byte>(stream[at]);
    reader.advance(1);
  }
  EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(reader.take().payload.get()), 6),
            "abcdef");
}

TEST(FrameReader, SkipsAReplay) {
  EXPECT_EQ(read(frame(0, "a") + frame(1, "b") + frame(0, "a") + frame(1, "b") + frame(2, "c")),
            (Events{"0a", "1b", "replayed", "replayed", "2c"}));
}

TEST(FrameReader, NoticesAFrameThatIsLeftOut) {
  EXPECT_EQ(read(frame(0, "a") + frame(2, "c")), (Events{"0a", "altered"}));
}

TEST(FrameReader, NoticesAChangeInAnyByteOfAHeader) {
  for (std::size_t place = 0; place < sizeof(SealedHeader); ++place) {
    std::string second = frame(1, "b");
    second[place] ^= 1;
    EXPECT_EQ(read(frame(0, "a") + second), (Events{"0a", "altered"})) << place;
  }
}

TEST(FrameReader, TakesNoPayloadPastTheLimit) {
  EXPECT_EQ(read(frame(0, "", payload_limit + 1)), Events{"altered"});
}

}  // namespace
}  // namespace kingpost::detail::net
