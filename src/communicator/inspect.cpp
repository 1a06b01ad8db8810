#include "kingpost/detail/inspect.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "communicator/inspect.hpp"
#include "communicator/state.hpp"
#include "kingpost/atom/packed_tile.hpp"
#include "tuning/choice.hpp"

namespace kingpost::detail {

void force_plan(Communicator& communicator, std::string_view text) {
  Settings settings = Settings::from_environment();
  const std::optional<AtomKind> ambient = std::exchange(settings.atom, std::nullopt);
  const CommunicatorState::Use executor(communicator);
  Table table = executor->local().table();
  settings.apply(apply_table_items(text, executor->local().machine(),
                                   executor->local().members().size(), table));
  if (settings.atom && runs_on_gpu(*settings.atom) != communicator.device().is_cuda()) {
    refuse("atom: ", communicator.device().to_string(), " cannot run \"", name_of(*settings.atom),
           "\"");
  }
  if (!settings.atom) settings.atom = ambient;
  executor->local().use_plans(settings, std::move(table));
}

std::vector<std::string> available_atoms(const Communicator& communicator) {
  std::vector<std::string> names;
  const CommunicatorState::Use executor(communicator);
  for (const AtomKind atom : executor->local().backend().atoms()) names.emplace_back(name_of(atom));
  return names;
}

namespace {

template <int Blocks>
std::size_t packed_bytes(const std::byte* data, std::size_t bytes) {
  std::array<std::byte, PackedBlock::room_bytes> scratch = {};
  TileMover mover(scratch.data());
  PackedTile<Blocks> tile = {};
  std::size_t total = bytes % tile.bytes;
  for (std::size_t offset = 0; offset + tile.bytes <= bytes; offset += tile.bytes) {
    mover.load(tile, data + offset, tile.bytes);
    mover.pack(tile, [&](int /*block*/, std::uint32_t size) -> std::byte* {
      total += TileMover::in_units(size);
      return nullptr;
    });
  }
  return total;
}

}  // namespace

std::size_t packed_bytes(ConstArray array) {
  const int blocks = blocks_in_tile(array.type);
  if (blocks == 0) return array.bytes();
  const auto* const data = static_cast<const std::byte*>(array.data);
  return blocks == 1 ? packed_bytes<1>(data, array.bytes()) : packed_bytes<2>(data, array.bytes());
}

std::string last_modes(const Communicator& communicator) {
  const CommunicatorState::Use executor(communicator);
  std::uint64_t modes = 0;
  executor->local().backend().copy(&modes, &executor->local().workspace().local->modes,
                                   sizeof modes);
  return mode_names(modes);
}

std::string mode_names(std::uint64_t modes) {
  std::string names;
  for (const auto& [bit, name] :
       {std::pair(packet_mode, "packet"), {staged_mode, "staged"}, {direct_mode, "direct"}}) {
    if ((modes & bit) != 0) names += text(names.empty() ? "" : "+", name);
  }
  return names;
}

std::size_t packet_capacity_bytes(const Communicator& communicator) {
  return CommunicatorState::Use(communicator)->local().workspace().packet_slot_bytes / 2;
}

std::vector<std::size_t> plan_thresholds(const Communicator& communicator, Operation operation) {
  const CommunicatorState::Use executor(communicator);
  for (const Collective& collective : data_collectives) {
    if (collective.operation == operation)
      return executor->local().planner().thresholds(collective);
  }
  return {};
}

}  // namespace kingpost::detail
