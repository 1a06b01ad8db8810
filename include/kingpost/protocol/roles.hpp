// From a collective's declaration and a rank's buffers to one call: who sends, receives and owns
// shares, and what peers may address. The host and the device API both set calls up with these.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kingpost/protocol/workspace.hpp"

namespace kingpost::detail {

KINGPOST_INLINE void assign_roles(Collective collective, int root_rank, int ranks, Call& call) {
  const RankRun all = {0, static_cast<std::uint8_t>(ranks)};
  const RankRun root = {static_cast<std::uint8_t>(root_rank), 1};
  call.input_layout = collective.input;
  call.output_layout = collective.output;
  call.senders = collective.root == Root::sends ? root : all;
  call.receivers = collective.root == Root::receives ? root : all;
  // The root of a broadcast has the data already.
  if (collective.root == Root::sends && collective.input == Layout::whole) {
    call.receivers = {0, static_cast<std::uint8_t>(ranks - 1), root.first};
  }
}

/// For a whole-to-whole call whose size is set. Its root, or `max_ranks` if it has none, is busy
/// sending or receiving everything, and owns no share.
KINGPOST_INLINE void assign_owners(int ranks, int root, Call& call) {
  const int owners = root < ranks ? ranks - 1 : ranks;
  const std::size_t round_bytes = std::size_t{grain_bytes} * larger(owners, 1);
  call.owners = {0, static_cast<std::uint8_t>(owners), static_cast<std::uint8_t>(root)};
  call.share_bytes = (call.bytes + round_bytes - 1) / round_bytes * grain_bytes;
  if (owners == 0) call.signature.exposure = 0;
}

KINGPOST_INLINE bool buffers_overlap(const Call& call) {
  return larger(address_of(call.input), address_of(call.output)) <
         smaller(address_of(call.input) + call.input_capacity_bytes,
                 address_of(call.output) + call.output_capacity_bytes);
}

/// The one overlap that equal counts allow: the same buffer, or the smaller as this rank's part of
/// the larger.
KINGPOST_INLINE bool is_in_place(const Call& call, int rank) {
  const std::size_t own_offset = rank * (call.bytes + call.gap_bytes);
  return address_of(call.input) + (call.input_layout == Layout::parts ? own_offset : 0) ==
         address_of(call.output) + (call.output_layout == Layout::parts ? own_offset : 0);
}

/// The ExposureBits of a call whose places are set: none, unless they would do for the direct mode.
KINGPOST_INLINE std::uint8_t exposure_of(const Call& call, Action action) {
  if (call.input_place.views == nullptr && call.output_place.views == nullptr &&
      call.input_capacity_bytes + call.output_capacity_bytes != 0) {
    return 0;
  }
  bool input = call.input_place.views != nullptr || call.input_capacity_bytes == 0;
  bool output = call.output_place.views != nullptr || call.output_capacity_bytes == 0;
  if (call.input_layout == Layout::whole && call.output_layout == Layout::whole) {
    input = output = input && output;
  } else if (call.input_layout == call.output_layout && buffers_overlap(call)) {
    // An exchange in place would overwrite parts that peers have yet to read.
    input = output = false;
  } else if (action == Action::reduce || call.signature.variable) {
    // Peers cannot push into a sum. With variable counts only the receiver can tell that a part is
    // too long, so it must do the copying.
    output = false;
  }
  return (input ? exposes_input : 0) | (output ? exposes_output : 0);
}

}  // namespace kingpost::detail
