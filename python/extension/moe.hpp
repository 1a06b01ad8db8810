// What the bindings of kingpost.moe share. The package wraps them, and allocates their outputs.
#pragma once

#include "kingpost/moe.hpp"
#include "shaped_array.hpp"

namespace kingpost::python {

/// All that a plan depends on besides the loads.
struct MoeLayout {
  moe::Layout layout;
  moe::PlanOptions balance;
};

/// Checks the shape of top-k indices or of a dense map.
moe::Routing to_routing(const ShapedArray& routing, ConstArray elements, int experts, int top_k);

}  // namespace kingpost::python
