// The first round of a set-up, in which ranks tell each other where they are.
#pragma once

#include <vector>

#include "net/host_map.hpp"
#include "net/meeting.hpp"

namespace kingpost::detail::hosts {

net::Card own_card(const net::Meeting& meeting, bool on_gpu, const Options& options,
                   const HostSettings& settings);
/// Collective. Throws for a rank of another version, token or size.
std::vector<net::Card> swap_cards(net::Meeting& meeting, const net::Card& own);
/// Throws on every rank if the cards do not make a job.
void check_cards(const std::vector<net::Card>& cards, const net::HostMap& hosts);
/// Only the job's ranks can work it out, and no other communicator has it.
net::Key key_for(const net::Key& secret, const std::vector<net::Card>& cards);

/// False if this process cannot see the other's.
bool has_ended(const net::Card& other, const net::Card& own);

}  // namespace kingpost::detail::hosts
