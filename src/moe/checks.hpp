// Checks the public arguments, and turns them into what kernels take.
#pragma once

#include <cstddef>
#include <initializer_list>

#include "kingpost/moe.hpp"
#include "moe/placement.hpp"

namespace kingpost::detail::mixture {

// Each throws std::invalid_argument, and begins its message with `call`.

Placement check_layout(const char* call, const moe::Layout& layout);
Aim check_balance(const char* call, const moe::PlanOptions& options);
void check_picks(const char* call, std::size_t tokens, int top_k);
Picks check_routing(const char* call, const moe::Routing& routing, int experts);

/// `array` must have one of `types`, and `count` aligned elements.
void check_shape(const char* call, const char* name, ConstArray array,
                 std::initializer_list<DataType> types, std::size_t count);
Integers check_integers(const char* call, const char* name, ConstArray array, std::size_t count);
std::int32_t* check_int32(const char* call, const char* name, Array array, std::size_t count);

}  // namespace kingpost::detail::mixture
