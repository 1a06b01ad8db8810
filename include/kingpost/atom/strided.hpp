// Copies between buffers whose bytes lie in runs with gaps between them, such as the rows of a
// tile. They take any kind of memory, any alignment and any number of threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kingpost/detail/bits.hpp"

namespace kingpost::detail {

/// Runs of `run_bytes`, a pitch apart. The first byte lies `start` bytes of runs after `first`.
template <class Byte>
struct Runs {
  Byte* first;
  std::size_t run_bytes = std::size_t{1} << 62;
  std::size_t pitch_bytes = 0;
  std::size_t start = 0;

  /// Zero in the low bits that are zero in every run's address and length.
  [[nodiscard]] KINGPOST_INLINE std::size_t alignment_bits() const {
    return address_of(first) | run_bytes | pitch_bytes | start;
  }
};

/// Walks runs in equal steps, and divides only when it is made.
template <class Byte>
class RunCursor {
 public:
  KINGPOST_INLINE RunCursor(const Runs<Byte>& runs, std::size_t position, std::uint32_t step_bytes)
      : run_bytes_(runs.run_bytes), gap_bytes_(runs.pitch_bytes - runs.run_bytes) {
    position += runs.start;
    const std::size_t run = position < run_bytes_ ? 0 : position / run_bytes_;
    const std::size_t runs_a_step =
        step_bytes < run_bytes_ ? 0 : step_bytes / static_cast<std::uint32_t>(run_bytes_);
    column_ = position - run * run_bytes_;
    address_ = address_of(runs.first) + run * runs.pitch_bytes + column_;
    column_step_ = static_cast<std::uint32_t>(step_bytes - runs_a_step * run_bytes_);
    address_step_ = runs_a_step * runs.pitch_bytes + column_step_;
  }

  [[nodiscard]] KINGPOST_INLINE Byte* get() const { return reinterpret<Byte*>(address_); }
  [[nodiscard]] KINGPOST_INLINE std::size_t bytes_left_in_run() const {
    return run_bytes_ - column_;
  }

  KINGPOST_INLINE void step() { move(column_step_, address_step_); }
  /// At most to the end of the run.
  KINGPOST_INLINE void skip(std::size_t bytes) { move(bytes, bytes); }

 private:
  KINGPOST_INLINE void move(std::size_t columns, std::size_t bytes) {
    column_ += columns;
    address_ += bytes;
    if (column_ >= run_bytes_) {
      column_ -= run_bytes_;
      address_ += gap_bytes_;
    }
  }

  std::size_t run_bytes_;
  std::size_t gap_bytes_;
  std::size_t column_;
  std::uintptr_t address_;
  std::uint32_t column_step_;
  std::size_t address_step_;
};

/// Neighbouring threads take neighbouring units, and each has `Batch` loads in flight.
template <class Unit, int Batch>
KINGPOST_INLINE void copy_units(int thread, int threads, const Runs<const std::byte>& from,
                                const Runs<std::byte>& to, std::size_t bytes) {
  const std::uint32_t step_bytes = threads * sizeof(Unit);
  std::size_t position = thread * sizeof(Unit);
  RunCursor source(from, position, step_bytes);
  RunCursor destination(to, position, step_bytes);
  KINGPOST_NO_UNROLL
  for (; position < bytes; position += std::size_t{Batch} * step_bytes) {
    const auto left = static_cast<std::uint32_t>(smaller<std::size_t>(bytes - position, 1 << 30));
    Unit units[Batch] = {};
    KINGPOST_UNROLL
    for (int i = 0; i < Batch; ++i) {
      if (i * step_bytes < left) units[i] = load_value<Unit>(source.get());
      source.step();
    }
    KINGPOST_UNROLL
    for (int i = 0; i < Batch; ++i) {
      if (i * step_bytes < left) store_value(destination.get(), units[i]);
      destination.step();
    }
  }
}

KINGPOST_COLD void copy_narrow_units(int thread, int threads, Runs<const std::byte> from,
                                     Runs<std::byte> to, std::size_t bytes,
                                     std::size_t alignment_bits) {
  if (alignment_bits % 4 == 0) {
    copy_units<std::uint32_t, 8>(thread, threads, from, to, bytes);
  } else if (alignment_bits % 2 == 0) {
    copy_units<std::uint16_t, 8>(thread, threads, from, to, bytes);
  } else {
    copy_units<std::uint8_t, 8>(thread, threads, from, to, bytes);
  }
}

/// Each of `threads` threads calls it with its index. On the CPU there is one.
template <int Batch = 4>
KINGPOST_INLINE void copy_runs(int thread, int threads, const Runs<const std::byte>& from,
                               const Runs<std::byte>& to, std::size_t bytes) {
  if (bytes == 0) return;
  if constexpr (warp_width == 1) {
    RunCursor source(from, 0, 0);
    RunCursor destination(to, 0, 0);
    for (std::size_t piece = 0; bytes != 0; bytes -= piece) {
      piece = smaller(bytes, smaller(source.bytes_left_in_run(), destination.bytes_left_in_run()));
      std::memmove(destination.get(), source.get(), piece);
      source.skip(piece);
      destination.skip(piece);
    }
  } else {
    const std::size_t alignment_bits = from.alignment_bits() | to.alignment_bits() | bytes;
    if (alignment_bits % sizeof(WordPair) == 0) {
      copy_units<WordPair, Batch>(thread, threads, from, to, bytes);
    } else {
      copy_narrow_units(thread, threads, from, to, bytes, alignment_bits);
    }
  }
}

}  // namespace kingpost::detail
