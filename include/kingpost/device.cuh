// Communication from inside a kernel. docs/tutorial.md introduces it, and docs/device.md has the
// rules. It is header-only, and needs no relocatable device code.
//
// A compiler other than nvcc gets the same API for CPU communicators, with a thread as the team.
#pragma once

#include "kingpost/device/port.hpp"
#include "kingpost/device/remote.hpp"
#include "kingpost/kingpost.hpp"
