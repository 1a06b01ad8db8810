// What a rank knows of all hosts, as text in a memfd, where `kingpost status` finds it.
#pragma once

#include "bootstrap/segment.hpp"

namespace kingpost::detail::hosts {

class Network;

/// What the memfd is called in /proc/PID/fd.
inline constexpr const char* bulletin_name = "kingpost-hosts";

Descriptor create_bulletin();
/// The first line is the same for all ranks of one communicator, and is not for showing. A zero
/// byte ends the text.
void write_bulletin(const Descriptor& bulletin, Network& network);

}  // namespace kingpost::detail::hosts
