#include "fused/norm_trial.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

namespace kingpost::test {
namespace {

/// Rows repeat after this many, which keeps the reference cheap.
constexpr std::size_t row_period = 7;
constexpr float epsilon = 1e-5F;

/// `count` is a power of two.
float sum_of_squares(const std::vector<float>& row, std::size_t first, std::size_t count) {
  if (first >= row.size()) return 0;
  if (count == 1) return row[first] * row[first];
  const volatile float left = sum_of_squares(row, first, count / 2);
  const volatile float right = sum_of_squares(row, first + count / 2, count / 2);
  return left + right;
}

Bytes repeat_rows(DataType type, const std::vector<Bits>& distinct, std::size_t count) {
  return tabulate(type, count, [&](std::size_t i) { return distinct[i % distinct.size()]; });
}

}  // namespace

std::string NormCase::describe() const {
  return text("a norm of ", rows, " x ", columns, " ", name_of(type), " to ",
              name_of(quantized.value_or(type)), in_place ? ", in place" : "", ", shifted by ",
              shift);
}

NormTrial::NormTrial(Rank& rank, const NormCase& shape, std::uint64_t seed)
    : rank_(rank),
      case_(shape),
      x_(rank.memory(), shape.type, shape.rows * shape.columns, shape.shift),
      residual_(rank.memory(), shape.type, shape.rows * shape.columns, shape.shift),
      weight_(rank.memory(), shape.type, shape.columns, shape.shift),
      out_(rank.memory(), out_type(), shape.rows * shape.columns, shape.shift),
      scale_(rank.memory(), DataType::float32,
             repeat(DataType::float32, 1, encode(DataType::float32, shape.scale.value_or(1)))) {
  reload(seed);
}

Bits NormTrial::input(int source, std::size_t row, std::size_t column) const {
  row %= row_period;
  const std::uint64_t owner = source < 0 ? 100 * (rank_.index() - source * max_ranks) : source;
  std::uint64_t bits = ((seed_ * 1009 + owner) * row_period + row) * 65537 + column;
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15;
  double value = (static_cast<double>(bits >> 40) / (1 << 23) - 1) * static_cast<double>(1 + row);
  if (case_.special_values && source >= -1) {
    const double smallest = decode(case_.type, 1);
    if (row == 1) value = column % 2 == 0 ? 0.0 : -0.0;
    if (row == 2) value *= 20 * smallest;
    if (row == 3 && column == 5) value = INFINITY;
    if (row == 4 && column == 2 && source == 0) value = NAN;
  }
  return encode(case_.type, value);
}

Bytes NormTrial::inputs(int source, std::size_t rows) const {
  std::vector<Bits> distinct(std::min(rows, row_period) * case_.columns);
  for (std::size_t i = 0; i < distinct.size(); ++i)
    distinct[i] = input(source, i / case_.columns, i % case_.columns);
  return repeat_rows(case_.type, distinct, rows * case_.columns);
}

void NormTrial::reload(std::uint64_t seed) {
  seed_ = seed;
  x_.write(inputs(rank_.index(), case_.rows));
  residual_.write(inputs(-1, case_.rows));
  weight_.write(inputs(-2, 1));
}

void NormTrial::issue() {
  rank_.note(case_.describe());
  NormOptions options = {.epsilon = epsilon};
  if (case_.scale) options.scale = scale_.array();
  rank_.comm().all_reduce_rms_norm(x_.array(), residual_.array(), weight_.array(), out().array(),
                                   options, rank_.on_stream());
}

void NormTrial::verify() const {
  const DataType type = case_.type;
  const auto real = [&](Bits bits) { return static_cast<float>(decode(type, bits)); };
  const std::size_t columns = case_.columns;
  std::vector<Bits> residuals;
  std::vector<Bits> outputs;
  std::vector<Bits> ranks(rank_.size());
  for (std::size_t row = 0; row < std::min(case_.rows, row_period); ++row) {
    std::vector<float> values(columns);
    double exact_squares = 0;
    for (std::size_t column = 0; column < columns; ++column) {
      for (int source = 0; source < rank_.size(); ++source)
        ranks[source] = input(source, row, column);
      residuals.push_back(
          encode(type, real(reduce_element(type, Op::sum, ranks, rank_.comm().hosts())) +
                           real(input(-1, row, column))));
      values[column] = real(residuals.back());
      exact_squares += static_cast<double>(values[column]) * values[column];
    }
    const float factor = 1 / std::sqrt(sum_of_squares(values, 0, std::bit_ceil(columns)) /
                                           static_cast<float>(columns) +
                                       epsilon);
    if (std::isfinite(exact_squares)) {
      EXPECT_NEAR(factor * std::sqrt(exact_squares / static_cast<double>(columns) + epsilon), 1,
                  1e-6);
    }
    for (std::size_t column = 0; column < columns; ++column) {
      const Bits normed =
          encode(type, real(encode(type, values[column] * factor)) * real(input(-2, 0, column)));
      outputs.push_back(case_.quantized
                            ? encode(out_type(), real(normed) * (1 / case_.scale.value_or(1)))
                            : normed);
    }
  }
  residual_.expect(repeat_rows(type, residuals, case_.rows * columns), "residual",
                   Compare::nans_alike);
  out().expect(repeat_rows(out_type(), outputs, case_.rows * columns), "out", Compare::nans_alike);
  if (!case_.in_place) x_.expect(inputs(rank_.index(), case_.rows), "x");
}

void NormTrial::verify_poisoned() const {
  residual_.expect_poison();
  out().expect_poison();
}

void check_norm(Rank& rank, const NormCase& shape) {
  NormTrial trial(rank, shape, rank.next_seed());
  trial.issue();
  rank.finish();
  trial.verify();
}

}  // namespace kingpost::test
