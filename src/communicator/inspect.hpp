// What kingpost/detail/inspect.hpp shares with the library's own tools.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "kingpost/protocol/collective.hpp"

namespace kingpost::detail {

/// All but the barrier.
inline constexpr std::array data_collectives = {
    collectives::all_reduce, collectives::all_gather, collectives::reduce_scatter,
    collectives::all_to_all, collectives::broadcast,  collectives::reduce,
    collectives::gather,     collectives::scatter};

/// Of ModeBits, such as "packet+staged".
std::string mode_names(std::uint64_t modes);

}  // namespace kingpost::detail
