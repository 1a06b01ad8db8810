// A rail is one rank of every host: those with the same place among their hosts' ranks. Each holds
// its host's partial result for the same slice, and together they finish it.
#pragma once

#include <optional>

#include "engine/multihost/combiner.hpp"
#include "engine/multihost/network_op.hpp"
#include "tuning/link_model.hpp"

namespace kingpost::detail::multihost {

struct RailWork {
  Combiner combiner;
  ExchangePlan exchange = ExchangePlan::one_shot;
  /// They may be the same if their types are.
  const std::byte* partial = nullptr;
  std::byte* result = nullptr;
  std::size_t count = 0;
  /// With these, all three lie on the device.
  std::span<std::byte> inboxes;
  /// The only host that needs the result. It takes one or two shots.
  std::optional<int> receiver;
};

Task run_on_rail(OpContext& context, const RailWork& work);

}  // namespace kingpost::detail::multihost
