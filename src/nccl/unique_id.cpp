// A unique id is text: a prefix, where to meet, a slash and a random token. The place is a host's
// scope, or "@" and the address of a hub.
#include "nccl/unique_id.hpp"

#include <cstring>
#include <list>
#include <mutex>

#include "communicator/rank.hpp"
#include "hosts/join.hpp"
#include "net/hub.hpp"

namespace kingpost::nccl {
namespace {

namespace net = detail::net;

constexpr std::string_view id_prefix = "kingpost-1/";

/// Returns the hub's address.
std::string open_hub(const std::string& token, const detail::HostSettings& settings,
                     bool spans_machines) {
  // Never destroyed: a forked child has none of their threads.
  static auto* const hubs = new std::list<net::Hub>();
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  hubs->remove_if([](const net::Hub& hub) { return hub.has_ended(); });
  const std::string address =
      spans_machines ? net::own_address(net::Place::parse(settings.master)) : "127.0.0.1";
  return hubs->emplace_back(net::Place{address, 0}, net::key_of(token)).place().to_string();
}

}  // namespace

ncclUniqueId make_unique_id() {
  const auto settings = detail::HostSettings::from_environment();
  const std::optional<detail::LaunchedRank> launched = detail::read_launcher();
  // Without a launcher, a label is the only sign that there are other hosts.
  const bool spans_machines = launched ? launched->spans_machines : !settings.host.empty();
  const std::string token = detail::random_token();
  const std::string place = spans_machines || !settings.host.empty()
                                ? "@" + open_hub(token, settings, spans_machines)
                                : detail::socket_scope();
  ncclUniqueId id = {};
  text(id_prefix, place, "/", token).copy(id.bytes, sizeof id.bytes);
  return id;
}

Comm::Join join_on_host(detail::Invitation invitation, Device device) {
  detail::check_membership(invitation.rank, invitation.size, {});
  return [invitation = std::move(invitation), device](const Options& options) {
    return detail::Access::make(std::make_unique<detail::Engine>(invitation, device, options));
  };
}

Comm::Join join_by_id(const ncclUniqueId& id, int rank, int size, Device device) {
  const std::string job(id.bytes, strnlen(id.bytes, sizeof id.bytes));
  const std::size_t slash = job.rfind('/');
  if (!job.starts_with(id_prefix) || slash < id_prefix.size()) {
    refuse("the unique id does not come from this library's ncclGetUniqueId; every process of the ",
           "job must load the same version of Kingpost");
  }
  const std::string place = job.substr(id_prefix.size(), slash - id_prefix.size());
  if (place == detail::socket_scope())
    return join_on_host({detail::make_socket_courier(), job, rank, size}, device);
  const std::optional<net::Place> hub =
      place.starts_with('@') ? net::Place::parse(place.substr(1)) : std::nullopt;
  if (!hub) {
    refuse<InvalidUsage>(
        "the unique id was made on another host, or in another network namespace, by a ",
        "process that did not know of other hosts; give each host a KINGPOST_HOST_ID of its own");
  }
  return [=, hub = *hub, secret = net::key_of(job.substr(slash + 1))](const Options& options) {
    return detail::hosts::join(*net::meet_at_hub(hub, secret, rank, size, options), device,
                               options);
  };
}

}  // namespace kingpost::nccl
