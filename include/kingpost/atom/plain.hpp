// The atom of ordinary loads and stores. It serves where the others cannot: a single thread of a
// GPU, buffers in shared memory or on the stack, and a user's threads on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/atom/reducer.hpp"
#include "kingpost/atom/strided.hpp"
#include "kingpost/atom/work_list.hpp"

namespace kingpost::detail {

class PlainAtom {
 public:
  static constexpr std::uint32_t warp_scratch_bytes = 0;

  KINGPOST_INLINE explicit PlainAtom(std::byte* /*warp_scratch*/ = nullptr) {}

  template <class Team>
  KINGPOST_INLINE static void run(const Team& team, const Transfer& transfer) {
    if (transfer.source == transfer.destination) return;
    copy_runs(team.thread(), team.threads(), {transfer.source}, {transfer.destination},
              transfer.bytes);
  }

  template <class Team, class Reducer>
  KINGPOST_INLINE static void run(const Team& team, const Reducer& reducer,
                                  const Folding& folding) {
    reduce(team, reducer, folding);
  }

  template <class Team, class Reducer>
  KINGPOST_INLINE static void run(const Team& team, const Reducer& reducer, const WorkList& list) {
    if (list.reduce_bytes != 0) reduce(team, reducer, list);
    for (int index = 0; list.longest_bytes != 0 && index < list.transfer_count; ++index) {
      run(team, list.transfers[list.first_transfer + index]);
    }
  }

 private:
  template <class Team, class Reducer, class List>
  KINGPOST_INLINE static void reduce(const Team& team, const Reducer& reducer, const List& list) {
    KINGPOST_NO_UNROLL
    for (std::size_t offset = std::size_t{8} * team.thread(); offset < list.reduce_bytes;
         offset += std::size_t{8} * team.threads()) {
      const auto bytes =
          static_cast<std::uint32_t>(smaller<std::size_t>(list.reduce_bytes - offset, 8));
      const auto is_whole = [&](const std::byte* address) {
        return bytes == 8 && address_of(address) % 8 == 0;
      };
      typename Reducer::Total total = {};
      KINGPOST_NO_UNROLL
      for (int i = 0; i < list.source_count; ++i) {
        const std::byte* const source = list.sources[i] + offset;
        fold(reducer, i == 0, total,
             is_whole(source) ? load_value<std::uint64_t>(source) : load_bytes(source, bytes));
      }
      const std::uint64_t result = reducer.finish(total);
      KINGPOST_NO_UNROLL
      for (int i = 0; i < list.destination_count; ++i) {
        std::byte* const destination = list.destinations[i] + offset;
        if (is_whole(destination)) {
          store_value(destination, result);
        } else {
          store_bytes(destination, bytes, result);
        }
      }
    }
  }
};

}  // namespace kingpost::detail
