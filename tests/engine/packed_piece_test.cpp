// The format of a packed piece, as a CPU's thread writes and reads it.
#include "engine/multihost/packed_piece.hpp"

#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <random>
#include <vector>

#include "kingpost/detail/team.hpp"

namespace kingpost::detail::multihost {
namespace {

using Halves = std::vector<std::uint16_t>;

template <int Blocks>
class Codec {
 public:
  explicit Codec(std::size_t bytes)
      : piece_(team_, bytes, index_, scratch_.data()), bytes_(bytes) {}

  /// Returns the share of the bytes that travels.
  double round_trip(const Halves& halves) {
    const std::uint32_t bytes =
        piece_.pack(reinterpret_cast<const std::byte*>(halves.data()), wire.data());
    Halves back(halves.size());
    if (bytes == bytes_) {
      std::memcpy(back.data(), wire.data(), bytes);
    } else {
      // Only so much is sent.
      std::fill(wire.begin() + bytes, wire.end(), std::byte{0x5a});
      back = unpack();
    }
    EXPECT_EQ(back, halves);
    return bytes / static_cast<double>(bytes_);
  }

  Halves unpack() {
    Halves halves(bytes_ / 2);
    piece_.unpack(wire.data(), reinterpret_cast<std::byte*>(halves.data()));
    return halves;
  }

  std::vector<std::byte> wire = std::vector<std::byte>(net::payload_limit + overread_bytes);

 private:
  ThreadTeam team_{0, 1};
  PieceIndex index_ = {};
  std::array<std::byte, PackedBlock::room_bytes> scratch_ = {};
  PackedPiece<Blocks, ThreadTeam> piece_;
  std::size_t bytes_;
};

class PackedPieceTest : public testing::Test {
 protected:
  std::uint16_t normal() { return std::bit_cast<std::uint32_t>(normal_(random_)) >> 16; }
  std::uint16_t noise() { return random_(); }

 private:
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  std::normal_distribution<float> normal_;
};

TEST_F(PackedPieceTest, EveryPatternSurvivesAmongOrdinaryValuesAndAmongItsLike) {
  constexpr std::size_t count = net::payload_limit / 2;
  for (const std::size_t spacing : {1, 2, 16}) {
    for (std::size_t first = 0; first < 1 << 16; first += count / spacing) {
      Halves halves(count);
      for (std::size_t i = 0; i < count; ++i)
        halves[i] = i % spacing == 0 ? first + i / spacing : normal();
      const double share = Codec<1>(2 * count).round_trip(halves);
      EXPECT_LT(share, 1);
      Codec<2>(2 * count).round_trip(halves);
    }
  }
}

TEST_F(PackedPieceTest, LanesOfNoiseLieBesideCodedOnes) {
  for (const std::size_t count : {32'768U, 40'001U}) {
    Halves halves(count);
    for (std::size_t i = 0; i < count; ++i) halves[i] = i / 8 % 32 % 3 == 0 ? noise() : normal();
    EXPECT_NEAR(Codec<1>(2 * count).round_trip(halves), 0.83, 0.03);
  }
}

TEST_F(PackedPieceTest, SumsOfBfloat16PackBetterThanOtherFloats) {
  const auto widen = [](std::uint32_t half) { return std::bit_cast<float>(half << 16); };
  Halves sums;
  Halves others;
  while (sums.size() < 1 << 16) {
    const auto sum = std::bit_cast<std::array<std::uint16_t, 2>>(widen(normal()) + widen(normal()));
    sums.insert(sums.end(), sum.begin(), sum.end());
    others.insert(others.end(), {noise(), normal()});
  }
  EXPECT_LT(Codec<2>(1 << 17).round_trip(sums), 0.73);
  EXPECT_NEAR(Codec<2>(1 << 17).round_trip(others), 0.86, 0.01);
}

TEST_F(PackedPieceTest, APlainBlockMayHoldAnyByteInThePlaceOfTheMark) {
  for (std::uint16_t byte = 0; byte < 256; ++byte) {
    Halves halves(1 << 15);
    for (std::size_t i = 0; i < halves.size(); ++i) halves[i] = i < 1 << 14 ? normal() : noise();
    for (std::size_t i = 1 << 14; i < halves.size(); i += 1024)
      halves[i + PackedBlock::mark_offset / 2] = byte;
    EXPECT_LT(Codec<1>(2 * halves.size()).round_trip(halves), 0.9);
  }
}

TEST_F(PackedPieceTest, NoiseTravelsPlain) {
  Halves halves(50'000);
  for (std::uint16_t& half : halves) half = noise();
  EXPECT_EQ(Codec<1>(100'000).round_trip(halves), 1);
  EXPECT_EQ(Codec<2>(100'000).round_trip(halves), 1);
}

// Without encryption a piece can be changed on its way. AddressSanitizer checks the bounds.
TEST_F(PackedPieceTest, AnyBytesUnpackWithinTheirBuffers) {
  Codec<1> codec(net::payload_limit);
  for (std::byte& byte : codec.wire) byte = static_cast<std::byte>(noise());
  const Halves first = codec.unpack();
  EXPECT_EQ(codec.unpack(), first);
}

}  // namespace
}  // namespace kingpost::detail::multihost
