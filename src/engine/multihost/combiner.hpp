// The arithmetic between hosts, for the CPU. It has the definitions that the kernels have.
#pragma once

#include <cstddef>
#include <span>

#include "backend/cpu/vector_atom.hpp"

namespace kingpost::detail::multihost {

class Combiner {
 public:
  /// For elements of `result` type from `ranks` ranks, whose partial results have `partial` type.
  Combiner(DataType result, DataType partial, Op op, int ranks);

  const DataType result_type;
  const DataType partial_type;
  /// What a partial result is made with: an average is a sum until its end.
  const Op partial_op;

  [[nodiscard]] std::size_t partial_bytes(std::size_t count) const {
    return count * size_of(partial_type);
  }
  [[nodiscard]] std::size_t result_bytes(std::size_t count) const {
    return count * size_of(result_type);
  }

  /// What `fold` does, or `finish`.
  [[nodiscard]] Reduction reduction(bool is_last) const {
    return (is_last ? finishing_ : folding_).reduction;
  }

  using Sources = std::span<const std::byte* const>;
  /// Folds partial results, in order, into another. It may be one of them.
  void fold(Sources sources, std::byte* partial, std::size_t count) const;
  /// The same for the last time. It may overwrite `spare`, which has room for a partial result and
  /// may be a source.
  void finish(Sources sources, std::byte* spare, std::byte* result, std::size_t count) const;
  /// From elements of the result's type.
  void widen(const std::byte* elements, std::byte* partial, std::size_t count) const;

 private:
  struct Loop {
    ReduceLoop run;
    Reduction reduction;
  };

  void apply(const Loop& loop, Sources sources, std::byte* destination, std::size_t count) const;

  Loop folding_;
  Loop finishing_;
};

}  // namespace kingpost::detail::multihost
