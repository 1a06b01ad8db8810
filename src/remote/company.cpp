#include "remote/company.hpp"

namespace kingpost::detail {

std::optional<int> Company::local_rank(int peer) const {
  if (network == nullptr) return peer;
  if (network->hosts.host_of(peer) != network->host()) return std::nullopt;
  return network->hosts.index_of(peer);
}

bool Company::has_failed() const {
  if (network != nullptr) return network->has_failed();
  return local.group().has_failed() || local.group().find_dead();
}

void Company::throw_if_failed() const {
  if (network != nullptr) {
    network->throw_if_failed();
  } else {
    local.group().check();
  }
}

void Company::fail(const Diagnosis& diagnosis) const {
  if (network != nullptr) {
    network->watch.fail(diagnosis);
  } else {
    local.group().fail(diagnosis);
    local.backend().raise_alarm();
  }
}

std::optional<std::string> Company::loss_of(int peer) const {
  if (network == nullptr) {
    if (!local.group().has_left(peer)) return std::nullopt;
    return describe_departure(local.group().page().board, peer);
  }
  if (network->watch.standing(peer) == net::Standing::present) return std::nullopt;
  return network->watch.describe_loss({peer}).cause;
}

void Company::throw_error(const Diagnosis& diagnosis) const {
  detail::throw_error(diagnosis.kind, describe(options().name, diagnosis), diagnosis.ranks);
}

}  // namespace kingpost::detail
