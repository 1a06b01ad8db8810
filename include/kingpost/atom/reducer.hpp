// Reducers fold 8-byte words of elements: `start` with the first, `add` each further one, then
// `finish`. Every mode and atom reduces through these definitions, which is why all give the same
// bits.
#pragma once

#include <cstdint>

#include "kingpost/atom/formats.hpp"
#include "kingpost/atom/operators.hpp"

namespace kingpost::detail {

template <class ElementFormat, class ElementOperator>
struct Reducer {
  using Format = ElementFormat;
  using Operator = ElementOperator;
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;

  static constexpr bool reduces = true;
  /// Common reducers get the unrolled code paths, which cost build time and library size.
  static constexpr bool is_common = Operator::is_common;
  static constexpr int element_bytes = sizeof(Stored);
  static constexpr int word_elements = 8 / element_bytes;

  struct Total {
    Wide values[word_elements];
  };

  Operator op;

  KINGPOST_INLINE explicit Reducer(Reduction reduction) : op{reduction} {}
  KINGPOST_INLINE explicit Reducer(const Operator& given) : op(given) {}

  KINGPOST_INLINE static Total start(std::uint64_t word) {
    Total total;
    if constexpr (converts_pairs) {
      KINGPOST_UNROLL
      for (int i = 0; i < word_elements; i += 2) {
        Format::widen_pair(static_cast<std::uint32_t>(word >> (8 * element_bytes * i)),
                           total.values[i], total.values[i + 1]);
      }
    } else {
      const auto elements = reinterpret<Elements>(word);
      KINGPOST_UNROLL
      for (int i = 0; i < word_elements; ++i) total.values[i] = Format::widen(elements.values[i]);
    }
    return total;
  }

  KINGPOST_INLINE void add(Total& total, std::uint64_t word) const {
    const Total next = start(word);
    KINGPOST_UNROLL
    for (int i = 0; i < word_elements; ++i) {
      total.values[i] = op.combine(total.values[i], next.values[i]);
    }
  }

  [[nodiscard]] KINGPOST_INLINE std::uint64_t finish(const Total& total) const {
    if constexpr (converts_pairs) {
      std::uint64_t word = 0;
      KINGPOST_UNROLL
      for (int i = 0; i < word_elements; i += 2) {
        const std::uint64_t pair =
            Format::narrow_pair(op.finish(total.values[i]), op.finish(total.values[i + 1]));
        word |= pair << (8 * element_bytes * i);
      }
      return word;
    } else {
      Elements elements;
      KINGPOST_UNROLL
      for (int i = 0; i < word_elements; ++i) {
        elements.values[i] = Format::narrow(op.finish(total.values[i]));
      }
      return reinterpret<std::uint64_t>(elements);
    }
  }

  /// Whether the whole reduction of two words is `add_two`.
  [[nodiscard]] KINGPOST_INLINE bool adds_two_natively() const {
    return is_common && op.reduction.op == Op::sum;
  }

  /// fp32 has more than twice the digits of a 16-bit float, so a sum of two that is rounded to fp32
  /// first has the bits of one that is rounded at once, which a GPU does in one instruction.
  [[nodiscard]] KINGPOST_INLINE std::uint64_t add_two(std::uint64_t a, std::uint64_t b) const {
    if constexpr (requires { Format::add_pairs(0U, 0U); }) {
      return std::uint64_t{Format::add_pairs(a >> 32, b >> 32)} << 32 | Format::add_pairs(a, b);
    } else {
      Total total = start(a);
      add(total, b);
      return finish(total);
    }
  }

 private:
  static constexpr bool converts_pairs = requires { Format::narrow_pair(0.0F, 0.0F); };

  struct Elements {
    Stored values[word_elements];
  };
};

/// The reducer of collectives that only move bytes: there is one contribution, and it is kept.
struct Copier {
  static constexpr bool reduces = false;
  static constexpr bool is_common = true;
  static constexpr int element_bytes = 1;
  using Total = std::uint64_t;

  Copier() = default;
  KINGPOST_INLINE explicit Copier(Reduction /*reduction*/) {}
  KINGPOST_INLINE static Total start(std::uint64_t word) { return word; }
  KINGPOST_INLINE static void add(Total& /*total*/, std::uint64_t /*word*/) {}
  KINGPOST_INLINE static std::uint64_t finish(Total total) { return total; }
};

/// Folds the next contribution into `total`. The first is taken as it is, so that -0 survives.
template <class Reducer>
KINGPOST_INLINE void fold(const Reducer& reducer, bool is_first, typename Reducer::Total& total,
                          std::uint64_t word) {
  if (is_first) {
    total = reducer.start(word);
  } else {
    reducer.add(total, word);
  }
}

}  // namespace kingpost::detail
