// Keys that are derived from a job's token, with SipHash-2-4.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace kingpost::detail::net {

struct Key {
  std::uint64_t low = 0;
  std::uint64_t high = 0;

  /// Takes the same time wherever the two differ.
  bool operator==(const Key& other) const { return ((low ^ other.low) | (high ^ other.high)) == 0; }
};

inline std::uint64_t siphash(const Key& key, std::string_view message) {
  std::array<std::uint64_t, 4> v = {key.low ^ 0x736f6d6570736575, key.high ^ 0x646f72616e646f6d,
                                    key.low ^ 0x6c7967656e657261, key.high ^ 0x7465646279746573};
  const auto mix = [&](int into, int from, int turn) {
    v[into] += v[from];
    v[from] = std::rotl(v[from], turn) ^ v[into];
  };
  const auto stir = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      mix(0, 1, 13);
      v[0] = std::rotl(v[0], 32);
      mix(2, 3, 16);
      mix(0, 3, 21);
      mix(2, 1, 17);
      v[2] = std::rotl(v[2], 32);
    }
  };
  for (std::size_t offset = 0; offset <= message.size(); offset += 8) {
    std::uint64_t word = 0;
    if (message.copy(reinterpret_cast<char*>(&word), 8, offset) < 8) word |= message.size() << 56;
    v[3] ^= word;
    stir(2);
    v[0] ^= word;
  }
  v[2] ^= 0xff;
  stir(4);
  return v[0] ^ v[1] ^ v[2] ^ v[3];
}

/// Tells nothing of `key`, or of what it gives for another purpose.
inline Key derive(const Key& key, std::string_view purpose) {
  return {siphash(key, purpose), siphash({key.low ^ 1, ~key.high}, purpose)};
}

inline Key key_of(std::string_view token) { return derive({}, token); }

}  // namespace kingpost::detail::net
