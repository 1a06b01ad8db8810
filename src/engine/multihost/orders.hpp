// What the proxy has a kernel do for an op: all that touches the device's memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "engine/multihost/moves.hpp"
#include "engine/multihost/packed_piece.hpp"
#include "kingpost/atom/operators.hpp"

namespace kingpost::detail::multihost {

/// Partial results that are added in order. One is this rank's own, and the others lie in inboxes.
struct Terms {
  const std::byte* inboxes = nullptr;
  const std::byte* own = nullptr;
  std::uint32_t stride_bytes = 0;
  std::uint16_t count = 0;
  std::uint16_t own_place = 0;

  [[nodiscard]] KINGPOST_INLINE const std::byte* at(int place) const {
    if (place == own_place) return own;
    return inboxes + std::size_t{stride_bytes} * (place - (place > own_place ? 1 : 0));
  }
};

struct WorkOrder {
  enum class Kind : std::uint8_t {
    /// The op has ended, and so has the work of the block that takes this.
    end,
    copy,
    pack,
    unpack,
    fold,
  };

  Kind kind = Kind::end;
  /// Of the source.
  DataType type = DataType::bits8;
  /// A fold of float32 may give a narrower type.
  DataType result_type = DataType::bits8;
  /// Of the plain source, or of one term.
  std::uint32_t bytes = 0;
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  Terms terms = {};
  Reduction reduction = {};
};

template <class Format, class Team>
KINGPOST_INLINE void fold_terms(const Team& team, const WorkOrder& order) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  constexpr std::uint32_t batch = warp_width == 1 ? 1 : 8;
  const std::uint32_t count = order.bytes / sizeof(Stored);
  const std::uint32_t step = team.threads();
  const AnyOperator op = {order.reduction};
  KINGPOST_NO_UNROLL
  for (std::uint32_t first = team.thread(); first < count; first += batch * step) {
    const auto for_each_element = [&](auto visit) {
      KINGPOST_UNROLL
      for (std::uint32_t i = 0; i < batch; ++i) {
        if (first + i * step < count) visit(i, std::size_t{first + i * step});
      }
    };
    Wide totals[batch] = {};
    KINGPOST_NO_UNROLL
    for (int place = 0; place < order.terms.count; ++place) {
      const std::byte* const term = order.terms.at(place);
      Stored values[batch] = {};
      for_each_element([&](std::uint32_t i, std::size_t index) {
        values[i] = load_value<Stored>(term + index * sizeof(Stored));
      });
      KINGPOST_UNROLL
      for (std::uint32_t i = 0; i < batch; ++i) {
        const Wide value = Format::widen(values[i]);
        totals[i] = place == 0 ? value : op.combine(totals[i], value);
      }
    }
    const auto store_as = [&]<class Result>(Result /*format*/) {
      for_each_element([&](std::uint32_t i, std::size_t index) {
        const Wide total = order.reduction.op == Op::avg
                               ? FixedOperator<Op::avg>{order.reduction}.finish(totals[i])
                               : totals[i];
        store_value(order.to + index * sizeof(typename Result::Stored), Result::narrow(total));
      });
    };
    if constexpr (std::is_same_v<Stored, float>) with_narrow_format(order.result_type, store_as);
    if (order.result_type == order.type) store_as(Format());
  }
}

template <class Team>
KINGPOST_INLINE void fold_terms(const Team& team, const WorkOrder& order) {
  const auto fold_as = [&]<class Format>(Format /*format*/) { fold_terms<Format>(team, order); };
  const DataType type = order.type;
  with_narrow_format(type, fold_as);
  if (type == DataType::float32) fold_as(Native<float>());
  if (type == DataType::float64) fold_as(Native<double>());
  if (type == DataType::int8 || type == DataType::uint8) fold_as(Native<std::uint8_t>());
  if (type == DataType::int32 || type == DataType::uint32) fold_as(Native<std::uint32_t>());
  if (type == DataType::int64 || type == DataType::uint64) fold_as(Native<std::uint64_t>());
}

/// Carries out the orders of a short op, which are all copies. It returns the bytes written.
struct CopyingServer {
  template <class Team>
  KINGPOST_INLINE std::uint32_t operator()(const Team& team, const WorkOrder& order) const {
    copy_runs(team.thread(), team.threads(), {order.from}, {order.to}, order.bytes);
    return order.bytes;
  }
};

/// The same for any order.
struct FullServer {
  PieceIndex& index;
  std::byte* warp_scratch;

  template <class Team>
  KINGPOST_INLINE std::uint32_t operator()(const Team& team, const WorkOrder& order) const {
    if (order.kind == WorkOrder::Kind::copy) return CopyingServer()(team, order);
    if (order.kind != WorkOrder::Kind::fold) {
      return blocks_in_tile(order.type) == 1 ? code<1>(team, order) : code<2>(team, order);
    }
    fold_terms(team, order);
    return order.bytes;
  }

 private:
  template <int Blocks, class Team>
  [[nodiscard]] KINGPOST_INLINE std::uint32_t code(const Team& team, const WorkOrder& order) const {
    PackedPiece<Blocks, Team> piece(team, order.bytes, index, warp_scratch);
    if (order.kind == WorkOrder::Kind::pack) return piece.pack(order.from, order.to);
    piece.unpack(order.from, order.to);
    return order.bytes;
  }
};

}  // namespace kingpost::detail::multihost
