// Multiplying elements by a scalar, for pre-multiplied sums. The CPU and the GPU share it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kingpost/atom/formats.hpp"
#include "kingpost/types.hpp"

namespace kingpost::nccl {

struct Scalar {
  DataType type = DataType::uint8;
  /// Its bytes, unless `address` is given.
  std::uint64_t bits = 0;
  /// Where to read it when the call runs.
  const void* address = nullptr;
};

/// Scales `rows` runs of `count` elements, and puts them back to back. With one row, the
/// destination may be the source.
struct Scaling {
  Scalar factor;
  const void* source = nullptr;
  void* destination = nullptr;
  std::size_t count = 0;
  int rows = 1;
  /// The elements from one row of the source to the next.
  std::size_t stride_count = 0;
};

/// Multiplies in a type that holds the product exactly, or else is the stored one, and rounds once.
template <class Format>
class Multiplier {
 public:
  using Stored = typename Format::Stored;

  KINGPOST_INLINE explicit Multiplier(const Scalar& factor)
      : factor_(Format::widen(factor.address != nullptr
                                  ? *static_cast<const Stored*>(factor.address)
                                  : from_bits(factor.bits))) {}

  KINGPOST_INLINE Stored operator()(Stored value) const {
    if constexpr (std::is_integral_v<typename Format::Wide>) {
      return static_cast<Stored>(value * factor_);
    } else {
      return Format::narrow(detail::exact_multiply(Format::widen(value), factor_));
    }
  }

 private:
  KINGPOST_INLINE static Stored from_bits(std::uint64_t bits) {
    Stored stored;
    memcpy(&stored, &bits, sizeof stored);
    return stored;
  }

  typename Format::Wide factor_;
};

/// Calls `visit` with a value of the type's format. Signed integers wrap as unsigned ones do.
template <class Visit>
auto with_format(DataType type, Visit visit) {
  using namespace detail;
  switch (type) {
    case DataType::bfloat16:
      return visit(BFloat16());
    case DataType::float16:
      return visit(Float16());
    case DataType::float32:
      return visit(Native<float>());
    case DataType::float64:
      return visit(Native<double>());
    case DataType::float8_e4m3:
      return visit(Float8E4M3());
    case DataType::float8_e5m2:
      return visit(Float8E5M2());
    default:
      return size_of(type) == 1   ? visit(Native<std::uint8_t>())
             : size_of(type) == 4 ? visit(Native<std::uint32_t>())
                                  : visit(Native<std::uint64_t>());
  }
}

/// The GPU kernel for a type. It takes a Scaling, and a row for each y of its grid.
const void* scaling_kernel(DataType type);

}  // namespace kingpost::nccl
