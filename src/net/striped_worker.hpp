// One thread and one connection carry a few GB/s at most, so long pieces are shared out among
// several workers, each with a thread and connections of its own. They then arrive in any order.
#pragma once

#include <memory>
#include <vector>

#include "base/settings.hpp"
#include "net/progress_thread.hpp"
#include "net/worker.hpp"

namespace kingpost::detail::net {

struct Stripe {
  /// All its payloads must be claims.
  std::unique_ptr<Worker> worker;
  /// The first has none: the caller drives it, and all short pieces take it.
  std::shared_ptr<ProgressThread> thread;
};

/// A striped worker's address.
struct StripeAddresses {
  std::vector<std::string> all;
};

void fields(auto& codec, StripeAddresses& addresses) {
  codec.length(addresses.all, tcp_thread_limit + 1);
  for (std::string& address : addresses.all) codec(address, address_limit);
}

/// Two ranks use as many stripes as both have.
std::unique_ptr<Worker> make_striped_worker(std::vector<Stripe> stripes);

}  // namespace kingpost::detail::net
