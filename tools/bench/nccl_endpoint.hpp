#pragma once

#include <span>

#include "endpoint.hpp"
#include "nccl_api.hpp"
#include "settings.hpp"

namespace kingpost::bench {

/// Sets NCCL's variables, except those that the user has set, and loads it. Throws
/// std::invalid_argument if this NCCL cannot do what the settings ask for.
NcclApi load_nccl(const Settings& settings);

/// `api` must outlive the endpoints.
Endpoints make_nccl_endpoints(const NcclApi& api, std::span<const Device> devices);
/// Collective among the processes of `meeting`, whose GPUs must be current. Those with different
/// labels as `host` talk through NCCL's sockets.
std::unique_ptr<Endpoint> make_nccl_endpoint(const NcclApi& api, Communicator& meeting,
                                             const std::string& host);

}  // namespace kingpost::bench
