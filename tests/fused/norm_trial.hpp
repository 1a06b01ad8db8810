// Runs the fused norm on generated rows, and compares it with separate, scalar steps.
#pragma once

#include <optional>
#include <string>

#include "support/rank.hpp"

namespace kingpost::test {

struct NormCase {
  std::size_t rows = 1;
  std::size_t columns = 8;
  DataType type = DataType::bfloat16;
  /// An fp8 type.
  std::optional<DataType> quantized = std::nullopt;
  std::optional<float> scale = std::nullopt;
  bool in_place = false;
  /// Elements by which all buffers are misaligned.
  std::size_t shift = 0;
  /// Rows hold zeros, subnormals, infinities and NaNs too.
  bool special_values = false;

  [[nodiscard]] std::string describe() const;
};

class NormTrial {
 public:
  /// All ranks must pass the same seed.
  NormTrial(Rank& rank, const NormCase& shape, std::uint64_t seed);

  void reload(std::uint64_t seed);
  void issue();
  void verify() const;
  void verify_poisoned() const;

 private:
  [[nodiscard]] DataType out_type() const { return case_.quantized.value_or(case_.type); }
  [[nodiscard]] const Buffer& out() const { return case_.in_place ? x_ : out_; }
  /// Source -1 is this rank's residual and -2 its weight.
  [[nodiscard]] Bits input(int source, std::size_t row, std::size_t column) const;
  [[nodiscard]] Bytes inputs(int source, std::size_t rows) const;

  Rank& rank_;
  NormCase case_;
  std::uint64_t seed_ = 0;
  Buffer x_, residual_, weight_, out_, scale_;
};

void check_norm(Rank& rank, const NormCase& shape);

}  // namespace kingpost::test
