// Cuts a window into pieces for a framework's allocator. Making a window is collective, but taking
// a piece is not: ranks may pass any part of any window to a call.
#pragma once

#include <nanobind/nanobind.h>

namespace kingpost::python {

void bind_arena(nanobind::module_& module);

}  // namespace kingpost::python
