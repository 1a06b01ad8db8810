// A team's copies and reductions between addresses that it can reach.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kingpost/device/handle.hpp"
#include "kingpost/device/operators.hpp"
#include "kingpost/device/teams.hpp"

namespace kingpost::experimental {

/// Shared memory for a team of up to `Warps` warps, which also picks its atom. It serves one Mover
/// or Port at a time.
template <class Atom, int Warps>
struct AtomScratch {
  alignas(
      128) std::byte opaque[Atom::warp_scratch_bytes == 0 ? 1 : Warps * Atom::warp_scratch_bytes];
};

}  // namespace kingpost::experimental

namespace kingpost::detail {

template <class Team>
using DefaultAtom = std::conditional_t<Team::has_whole_warps, WarpAtom, PlainAtom>;

template <class T>
KINGPOST_INLINE auto* bytes_of(T* elements) {
  static_assert(std::is_trivially_copyable_v<T>, "kingpost: elements must be trivially copyable");
  return reinterpret_cast<std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>*>(
      elements);
}

/// No buffer has more elements, and no product of this and an element's size overflows.
inline constexpr std::size_t element_limit = std::size_t{1} << 44;

/// The elements from a tile's first to its last, or `element_limit` if there are too many.
KINGPOST_INLINE std::size_t span_of(const device::Tile& tile, std::size_t pitch) {
  if (tile.rows == 0 || tile.columns == 0) return 0;
  if ((tile.rows | tile.columns | pitch) >> 31 != 0) return element_limit;
  return smaller((tile.rows - 1) * pitch + tile.columns, element_limit);
}

}  // namespace kingpost::detail

namespace kingpost::device {

/// Every thread of a team makes one, and all make the same calls with the same arguments. A call
/// sees all that the team wrote before it, and is complete for the whole team when it returns.
///
/// The first error sticks: later calls do nothing and return it, so one look at `status` will do.
template <Team TeamType, class Atom = detail::DefaultAtom<TeamType>>
class Mover {
 public:
  KINGPOST_INLINE explicit Mover(const TeamType& team) : team_(team), atom_(nullptr) {
    require(team.exists(), Status::bad_team);
  }

  template <int Warps>
  KINGPOST_INLINE Mover(const TeamType& team, experimental::AtomScratch<Atom, Warps>& scratch)
      : team_(team),
        atom_(scratch.opaque + static_cast<unsigned>(team.thread()) / detail::warp_width % Warps *
                                   Atom::warp_scratch_bytes) {
    static_assert(TeamType::has_whole_warps,
                  "kingpost: an atom with scratch needs at least a warp");
    require(team.exists() && team.threads() <= Warps * detail::warp_width, Status::bad_team);
  }

  /// A copy would have its own idea of the scratch, and keep its errors to itself.
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;

  KINGPOST_INLINE ~Mover() {
    if constexpr (requires { atom_.close(); }) atom_.close();
  }

  [[nodiscard]] KINGPOST_INLINE Status status() const { return status_; }
  [[nodiscard]] KINGPOST_INLINE const TeamType& team() const { return team_; }

  /// Either end may be in any kind of memory, shared memory included. They must not overlap in
  /// part.
  template <class T>
  KINGPOST_INLINE Status copy(T* to, const T* from, std::size_t count) {
    if (!require(count < detail::element_limit, Status::out_of_range)) return status_;
    const detail::Transfer transfer = {detail::bytes_of(from), detail::bytes_of(to),
                                       count * sizeof(T)};
    return move(detail::lies_in_global_memory(to) && detail::lies_in_global_memory(from), transfer);
  }

  template <class T>
  KINGPOST_INLINE Status copy(T* to, const T* from, const Tile& tile) {
    if (!require(detail::span_of(tile, tile.to_pitch) < detail::element_limit &&
                     detail::span_of(tile, tile.from_pitch) < detail::element_limit,
                 Status::out_of_range) ||
        !require(tile.rows <= 1 || tile.to_pitch >= tile.columns, Status::bad_argument)) {
      return status_;
    }
    const std::size_t row_bytes = tile.columns * sizeof(T);
    team_.sync();
    detail::copy_runs(team_.thread(), team_.threads(),
                      {detail::bytes_of(from), row_bytes, tile.from_pitch * sizeof(T)},
                      {detail::bytes_of(to), row_bytes, tile.to_pitch * sizeof(T)},
                      tile.rows * row_bytes);
    team_.sync();
    return status_;
  }

  /// to[i] = op over from[0][i] to from[sources - 1][i], in that order. `to` may be one of them.
  template <class T, class Operator = Sum>
  KINGPOST_INLINE Status reduce(T* to, const T* const* from, int sources, std::size_t count,
                                Operator op = {}) {
    if (!require(sources >= 1 && sources <= 0xffff, Status::bad_argument)) return status_;
    // The list itself may have been written by other threads.
    team_.sync();
    const detail::AddressList list = {reinterpret_cast<const std::byte* const*>(from), 0};
    bool global = true;
    for (int i = 0; i < sources; ++i) global = global && detail::lies_in_global_memory(list[i]);
    return fold(to, list, global, sources, count, op);
  }

 protected:
  /// Whether the call may go on.
  KINGPOST_INLINE bool require(bool condition, Status otherwise) {
    if (status_ == Status::ok && !condition) status_ = otherwise;
    return status_ == Status::ok;
  }

  /// Runs `call` even if the communicator's failure has stuck, which then stays the status.
  template <class Call>
  KINGPOST_INLINE Status even_after_failure(Call call) {
    const Status before = status_;
    const bool has_failed = before >= Status::timeout && before <= Status::failed;
    if (has_failed) status_ = Status::ok;
    call();
    if (has_failed) status_ = before;
    return status_;
  }

  [[nodiscard]] KINGPOST_INLINE Atom& atom() { return atom_; }

  /// `global`: whether all sources are in global memory.
  template <class T, class Operator>
  KINGPOST_INLINE Status fold(T* to, detail::AddressList from, bool global, int sources,
                              std::size_t count, const Operator& op) {
    if (!require(count < detail::element_limit, Status::out_of_range)) return status_;
    [[maybe_unused]] const detail::DefaultArithmetic arithmetic;
    return move(global && detail::lies_in_global_memory(to), detail::make_reducer<T>(op, sources),
                detail::Folding{from, {detail::bytes_of(to)}, sources, count * sizeof(T)});
  }

 private:
  template <class... Work>
  KINGPOST_INLINE Status move(bool global, const Work&... work) {
    team_.sync();
    if (global && !std::is_same_v<Atom, detail::PlainAtom>) {
      atom_.run(team_, work...);
    } else {
      detail::PlainAtom::run(team_, work...);
    }
    team_.sync();
    return status_;
  }

  TeamType team_;
  Atom atom_;
  Status status_ = Status::ok;
};

}  // namespace kingpost::device
