// The atom for slow links. What it puts into the workspace is packed, and fewer bytes cross.
//
// There each block has room for its worst case, so a chunk takes 17/16 of its size. Both ends cut a
// chunk into the same tiles, and a last one that is not whole travels plain.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/packed_tile.hpp"
#include "kingpost/atom/reducer.hpp"
#include "kingpost/atom/work_list.hpp"

namespace kingpost::detail {

/// Which buffers hold packed data, and of which type.
struct Packing {
  const std::byte* first;
  std::size_t bytes;
  /// See `blocks_in_tile`.
  int blocks;

  [[nodiscard]] KINGPOST_INLINE bool holds(const std::byte* address) const {
    return address_of(address) - address_of(first) < bytes;
  }
};

class PackingAtom {
 public:
  static constexpr std::uint32_t warp_scratch_bytes = PackedBlock::room_bytes;

  KINGPOST_INLINE PackingAtom(std::byte* warp_scratch, Packing packing)
      : mover_(warp_scratch), packing_(packing) {}

  template <class Team, class Reducer>
  KINGPOST_INLINE void run(const Team& team, const Reducer& reducer, const WorkList& list) {
    if constexpr (Reducer::reduces) {
      run_list<Reducer::element_bytes / 2>(team, reducer, list);
    } else if (packing_.blocks == 1) {
      run_list<1>(team, reducer, list);
    } else {
      run_list<2>(team, reducer, list);
    }
  }

  template <class Team>
  KINGPOST_INLINE void run(const Team& team, const Transfer& transfer, int blocks) {
    if (blocks == 1) {
      copy<1>(team, &transfer, 1, transfer.bytes);
    } else {
      copy<2>(team, &transfer, 1, transfer.bytes);
    }
  }

 private:
  template <int Blocks, class Team, class Reducer>
  KINGPOST_INLINE void run_list(const Team& team, const Reducer& reducer, const WorkList& list) {
    if (list.reduce_bytes != 0) reduce<Blocks>(team, reducer, list);
    if (list.longest_bytes != 0) {
      copy<Blocks>(team, list.transfers + list.first_transfer, list.transfer_count,
                   list.longest_bytes);
    }
  }

  /// Tiles are dealt out across the transfers first, so that all peers' links are busy at once.
  template <int Blocks, class Team>
  KINGPOST_INLINE void copy(const Team& team, const Transfer* transfers, std::uint32_t count,
                            std::size_t longest) {
    KINGPOST_NO_UNROLL
    for (std::size_t item = warp_of(team);; item += warps_of(team)) {
      const std::size_t index = item / count;
      if (index * PackedTile<Blocks>::bytes >= longest) return;
      const Transfer transfer = transfers[(item + index) % count];
      const std::uint32_t bytes = bytes_of<Blocks>(index, transfer.bytes);
      if (bytes == 0 || transfer.source == transfer.destination) continue;
      PackedTile<Blocks> tile;
      read(tile, transfer.source, index, bytes);
      write(tile, transfer.destination, index, bytes);
    }
  }

  /// It starts at the other end of the team, so that it runs beside short copies.
  template <int Blocks, class Team, class Reducer>
  KINGPOST_INLINE void reduce(const Team& team, const Reducer& reducer, const WorkList& list) {
    KINGPOST_NO_UNROLL
    for (std::size_t index = warps_of(team) - 1 - warp_of(team);; index += warps_of(team)) {
      const std::uint32_t bytes = bytes_of<Blocks>(index, list.reduce_bytes);
      if (bytes == 0) return;
      PackedTile<Blocks> tile;
      typename Reducer::Total totals[Blocks * lanes_of_thread * 8] = {};
      KINGPOST_NO_UNROLL
      for (int source = 0; source < list.source_count; ++source) {
        read(tile, list.sources[source], index, bytes);
        for_each_word(tile, [&](int i, std::uint32_t& low, std::uint32_t& high) {
          fold(reducer, source == 0, totals[i], std::uint64_t{high} << 32 | low);
        });
      }
      for_each_word(tile, [&](int i, std::uint32_t& low, std::uint32_t& high) {
        const std::uint64_t word = reducer.finish(totals[i]);
        low = static_cast<std::uint32_t>(word);
        high = static_cast<std::uint32_t>(word >> 32);
      });
      KINGPOST_NO_UNROLL
      for (int i = 0; i < list.destination_count; ++i)
        write(tile, list.destinations[i], index, bytes);
    }
  }

  template <int Blocks, class Visit>
  KINGPOST_INLINE static void for_each_word(PackedTile<Blocks>& tile, Visit visit) {
    KINGPOST_UNROLL
    for (int i = 0; i < Blocks * lanes_of_thread * 8; ++i) {
      std::uint32_t* const pair =
          &tile.parts[i / 8 / lanes_of_thread].lanes[i / 8 % lanes_of_thread][i % 8 * 2L];
      visit(i, pair[0], pair[1]);
    }
  }

  template <int Blocks>
  KINGPOST_INLINE static std::uint32_t bytes_of(std::size_t index, std::size_t total_bytes) {
    const std::size_t left = total_bytes - smaller(total_bytes, index * PackedTile<Blocks>::bytes);
    return static_cast<std::uint32_t>(smaller<std::size_t>(left, PackedTile<Blocks>::bytes));
  }

  template <int Blocks>
  [[nodiscard]] KINGPOST_INLINE std::size_t offset_of(const std::byte* buffer,
                                                      std::size_t index) const {
    return index * Blocks *
           (packing_.holds(buffer) ? PackedBlock::room_bytes : PackedBlock::plain_bytes);
  }

  template <int Blocks>
  KINGPOST_INLINE void read(PackedTile<Blocks>& tile, const std::byte* buffer, std::size_t index,
                            std::uint32_t bytes) {
    const std::byte* const from = buffer + offset_of<Blocks>(buffer, index);
    if (packing_.holds(buffer) && bytes == tile.bytes) {
      mover_.unpack(tile,
                    [&](std::size_t block) { return from + block * PackedBlock::room_bytes; });
    } else {
      mover_.load(tile, from, bytes);
    }
  }

  template <int Blocks>
  KINGPOST_INLINE void write(const PackedTile<Blocks>& tile, std::byte* buffer, std::size_t index,
                             std::uint32_t bytes) {
    std::byte* const to = buffer + offset_of<Blocks>(buffer, index);
    if (packing_.holds(buffer) && bytes == tile.bytes) {
      mover_.pack(tile, [&](std::size_t block, std::uint32_t /*bytes*/) {
        return to + block * PackedBlock::room_bytes;
      });
    } else {
      mover_.store(tile, to, bytes);
    }
  }

  TileMover mover_;
  Packing packing_;
};

/// For send and receive: packs the messages of `least_bytes` or more whose type allows it, and
/// leaves the others to `Plain`.
template <class Plain>
struct MessagePacker {
  static constexpr std::uint32_t warp_scratch_bytes = PackingAtom::warp_scratch_bytes;
  static_assert(Plain::warp_scratch_bytes == 0);

  PackingAtom packing;
  std::size_t least_bytes;

  /// For a part of a message.
  template <class Team>
  KINGPOST_INLINE void run(const Team& team, const Transfer& transfer, DataType type,
                           std::size_t message_bytes) {
    if (message_bytes >= least_bytes && blocks_in_tile(type) != 0) {
      packing.run(team, transfer, blocks_in_tile(type));
    } else {
      Plain(nullptr).run(team, transfer);
    }
  }
};

}  // namespace kingpost::detail
