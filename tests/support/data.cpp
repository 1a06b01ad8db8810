#include "support/data.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace kingpost::test {
namespace {

Bits scramble(Bits a, Bits b) {
  Bits value = (a + 1) * 0x9E3779B97F4A7C15 + b;
  for (int round = 0; round < 3; ++round) value = (value ^ (value >> 31)) * 0xD6E8FEB86659FD93;
  return value ^ (value >> 32);
}

Bits random_float(const FloatFormat& format, Bits kind, Bits random) {
  const Bits leading_one = Bits{1} << format.mantissa_bits;
  const Bits sign = random & format.sign();
  const Bits mantissa = random % leading_one;
  const Bits choice = scramble(random, 0);
  switch (kind % 16) {
    case 0:
      return sign;
    case 1:
      return sign | mantissa;
    case 2: {
      const std::array<Bits, 6> edges{
          0, 1, leading_one, format.largest_finite, format.largest_finite + 1, format.sign() - 1};
      return sign | edges[choice % edges.size()];
    }
    case 3:
      return random & (format.sign() * 2 - 1);
    default:
      return sign | ((format.bias() - 2 + choice % 4) * leading_one) | mantissa;
  }
}

/// The kind of value depends on the position alone, so that like meets like across ranks.
Bits element_of(const Data& data, int rank, std::size_t index) {
  const Bits kind = scramble(data.seed, index % data_period);
  const Bits random = scramble(kind, rank);
  if (const FloatFormat* format = format_of(data.type)) return random_float(*format, kind, random);
  return kind % 4 == 0 ? random % 19 - 9 : random;
}

Bytes tile(Bytes period, std::size_t bytes) {
  period.reserve(bytes);
  while (period.size() < bytes) {
    const std::size_t done = period.size();
    period.resize(std::min(2 * done, bytes));
    std::memcpy(period.data() + done, period.data(), period.size() - done);
  }
  return period;
}

Bytes periodic(DataType type, std::size_t count, const std::function<Bits(std::size_t)>& element) {
  return tile(tabulate(type, std::min(count, data_period), element), count * size_of(type));
}

}  // namespace

Bytes Data::of_rank(int rank, std::size_t first, std::size_t count) const {
  return periodic(type, count, [&](std::size_t i) { return element_of(*this, rank, first + i); });
}

Bytes Data::reduced(Op op, int ranks, std::size_t first, std::size_t count,
                    std::span<const int> hosts) const {
  std::vector<Bits> column(ranks);
  return periodic(type, count, [&](std::size_t i) {
    for (int rank = 0; rank < ranks; ++rank) column[rank] = element_of(*this, rank, first + i);
    return reduce_element(type, op, column, hosts);
  });
}

Bytes tabulate(DataType type, std::size_t count, const std::function<Bits(std::size_t)>& element) {
  const std::size_t width = size_of(type);
  Bytes bytes(count * width);
  for (std::size_t i = 0; i < count; ++i) {
    const Bits low = element(i);
    const std::array<Bits, 2> words{low, ~low};
    std::memcpy(&bytes[i * width], words.data(), width);
  }
  return bytes;
}

Bytes repeat(DataType type, std::size_t count, Bits element) {
  return periodic(type, count, [element](std::size_t) { return element; });
}

}  // namespace kingpost::test
