#include "tuning/layout.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace kingpost::detail {
namespace {

/// Offsets in a region have 32 bits.
constexpr std::size_t region_limit_bytes = std::size_t{1} << 30;

/// Two slots of this size are worth a fence, and give each warp of a GPU's team a tile.
constexpr std::size_t ring_slot_step = 8 << 10;

std::optional<Workspace> divide(const Machine& machine, std::size_t ranks, std::size_t max_blocks,
                                std::size_t region_bytes) {
  const std::size_t teams = max_blocks * machine.teams;
  const std::size_t progress_offset = Workspace::headers_offset + ranks * line_bytes;
  const std::size_t packets_offset =
      round_up(progress_offset + teams * ranks * line_bytes, grain_bytes);
  if (region_bytes <= 2 * packets_offset) return std::nullopt;
  const std::size_t spare = region_bytes - 2 * packets_offset;

  // Send and receive get 16%. To fill NVLink each pair needs megabytes in flight, so there they get
  // up to 58%, of what collectives can spare.
  constexpr std::size_t collectives_bytes = std::size_t{26} << 20;
  const std::size_t messages_bytes =
      std::clamp(spare - std::min(spare, collectives_bytes), spare * 16 / 100,
                 spare * (machine.gpus.nvlink ? 58 : 16) / 100);
  // Packets get a third of the rest, for both halves. A CPU sends only short calls as packets.
  const bool on_cpu = machine.topology == Topology::cpu;
  std::size_t slot_bytes = round_down((spare - messages_bytes) / 6 / ranks, packet_slot_step);
  if (on_cpu) slot_bytes = std::min<std::size_t>(slot_bytes, 64 << 10);
  const std::size_t pair_bytes = messages_bytes / ranks;
  const std::size_t padded_step =
      ring_slot_step + (machine.has_pcie_links() ? ring_slot_step / 16 : 0);
  const std::size_t rings =
      std::clamp<std::size_t>(pair_bytes / (grain_bytes + ring_slots * padded_step), 1,
                              std::min<std::size_t>(teams, ring_limit));
  if (slot_bytes == 0 || pair_bytes / rings < std::size_t{grain_bytes} * (ring_slots + 1)) {
    return std::nullopt;
  }
  const std::size_t slot_room = std::min<std::size_t>(
      round_down((pair_bytes / rings - grain_bytes) / ring_slots, grain_bytes), 128 << 10);
  const std::size_t steps = slot_room / padded_step;
  const std::size_t ring_slot_bytes = steps == 0 ? slot_room : steps * ring_slot_step;
  // A GPU's team takes 4 KiB of packets at once, but on PCIe their flags soon cost more than a
  // fence. A CPU's fence is free, and waking a thread for another stripe is not.
  const std::size_t gpu_packet_bytes = machine.topology == Topology::host_memory ? 1024 : 4096;
  const std::size_t packet_limit_bytes =
      std::min(ring_slot_bytes / 2, on_cpu ? 64 : gpu_packet_bytes);
  const std::size_t least_stripe_bytes = on_cpu ? ring_slot_bytes : packet_limit_bytes;
  const std::size_t ring_bytes = ranks * rings * (grain_bytes + ring_slots * slot_room);

  // Staging gets the rest. Each block needs two sets of two cells a rank, of at least a grain.
  const std::size_t half_bytes = round_down((region_bytes - ring_bytes) / 2, grain_bytes);
  const std::size_t staging_offset = packets_offset + ranks * slot_bytes;
  if (half_bytes < staging_offset + max_blocks * 4 * ranks * grain_bytes) return std::nullopt;

  const auto narrow = [](std::size_t value) { return static_cast<std::uint32_t>(value); };
  return Workspace{.stride_bytes = narrow(region_bytes),
                   .half_bytes = narrow(half_bytes),
                   .size = static_cast<int>(ranks),
                   .size_reciprocal = narrow(((std::size_t{1} << 31) + ranks - 1) / ranks),
                   .max_blocks = static_cast<int>(max_blocks),
                   .packets_offset = narrow(packets_offset),
                   .packet_slot_bytes = narrow(slot_bytes),
                   .progress_offset = narrow(progress_offset),
                   .staging_offset = narrow(staging_offset),
                   .ring_flags_offset = narrow(2 * half_bytes),
                   .ring_data_offset = narrow(2 * half_bytes + ranks * rings * grain_bytes),
                   .ring_slot_bytes = narrow(ring_slot_bytes),
                   .least_stripe_bytes = narrow(least_stripe_bytes),
                   .stripe_packet_limit_bytes = narrow(packet_limit_bytes),
                   .rings = static_cast<int>(rings),
                   .ring_fraction = narrow(divide_up(1 << 20, rings)),
                   .ring_padding_bytes = narrow(steps * (padded_step - ring_slot_step))};
}

}  // namespace

Workspace lay_out(const Machine& machine, int ranks, int max_blocks, std::size_t total_bytes) {
  const std::size_t local = local_bytes(machine);
  std::size_t region_bytes =
      round_down(std::min(total_bytes - std::min(local, total_bytes), region_limit_bytes),
                 machine.granule_bytes);
  if (const auto workspace = divide(machine, ranks, max_blocks, region_bytes)) return *workspace;
  while (!divide(machine, ranks, max_blocks, region_bytes)) region_bytes += machine.granule_bytes;
  refuse("workspace_bytes: ", total_bytes, " is too small for ", ranks, " ranks of ", max_blocks,
         " blocks; give at least ", local + region_bytes);
}

}  // namespace kingpost::detail
