#include "job/rendezvous/rank_info.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/text.hpp"
#include "job/host/handle_exchange.hpp"

namespace kingpost::detail {
namespace {

std::uint64_t process_space() {
  struct stat space = {};
  return stat("/proc/self/ns/pid", &space) == 0 ? space.st_ino : 0;
}

std::string machine_name() {
  std::array<char, 65> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

net::Key proof_of(const net::Key& secret, int rank, RankInfo info) {
  info.proof = {};
  return net::derive(secret, text("info ", rank, " ", encode(std::move(info))));
}

}  // namespace

RankInfo own_rank_info(const Rendezvous& rendezvous, bool on_gpu, const Options& options,
                       const HostSettings& settings) {
  RankInfo info = {
      .size = rendezvous.size,
      .identity = options.host.empty() ? "machine " + socket_scope() : "label " + options.host,
      .scope = socket_scope(),
      .host_name = options.host.empty() ? machine_name() : options.host,
      .nonce = random_token(),
      .proof = {},
      .process = getpid(),
      .process_space = process_space(),
      .on_gpu = on_gpu,
      .is_proxied = settings.proxied && !on_gpu,
      .exchange = settings.exchange,
      .transport = settings.transport,
      .encrypts = settings.encrypts,
      .descriptor_limit = descriptor_limit(),
      .workspace_bytes =
          options.workspace_bytes ? std::max<std::size_t>(*options.workspace_bytes, 1) : 0};
  info.proof = proof_of(rendezvous.secret, rendezvous.rank, info);
  return info;
}

std::vector<RankInfo> gather_rank_info(Rendezvous& rendezvous, const RankInfo& own) {
  std::vector<RankInfo> infos(rendezvous.size);
  rendezvous.gather(encode(own), [&](int rank, const std::string& part) {
    const std::optional<RankInfo> info = decode<RankInfo>(part, rendezvous.size);
    if (!info || info->version != net::network_version) {
      throw Error(text("init: rank ", rank, " runs another version of Kingpost"), {rank});
    }
    if (info->proof != proof_of(rendezvous.secret, rank, *info)) {
      throw Error(
          text("init: rank ", rank, " has another KINGPOST_TOKEN than rank ", rendezvous.rank),
          {rank});
    }
    if (info->size != rendezvous.size) {
      throw CallMismatch(text("init: rank ", rendezvous.rank, " was given ", rendezvous.size,
                              " ranks, but rank ", rank, " expects ", info->size),
                         {std::min(rank, rendezvous.rank), std::max(rank, rendezvous.rank)});
    }
    infos[rank] = *info;
  });
  return infos;
}

HostMap hosts_of(const std::vector<RankInfo>& infos) {
  HostMap hosts;
  for (const RankInfo& info : infos) hosts.add(info.identity, info.host_name);
  return hosts;
}

void check_rank_info(const std::vector<RankInfo>& infos, const HostMap& hosts) {
  for (int rank = 0; rank < hosts.ranks(); ++rank) {
    const RankInfo& info = infos[rank];
    const std::vector<int>& neighbours = hosts.members(hosts.host_of(rank));
    if (info.scope != infos[neighbours[0]].scope) {
      throw Error(text("init: ranks ", neighbours[0], " and ", rank, " both count as host \"",
                       info.host_name,
                       "\", but do not share a machine and a network namespace; "
                       "give them different values of KINGPOST_HOST_ID"),
                  {neighbours[0], rank});
    }
    if (neighbours.size() > max_ranks) {
      refuse("size: a host has 1 to ", max_ranks, " ranks, not ", neighbours.size());
    }
    const char* const difference = info.on_gpu != infos[0].on_gpu           ? "the kind of device"
                                   : info.is_proxied != infos[0].is_proxied ? "KINGPOST_PROXY"
                                   : info.exchange != infos[0].exchange     ? "KINGPOST_EXCHANGE"
                                   : info.transport != infos[0].transport   ? "KINGPOST_TRANSPORT"
                                   : info.encrypts != infos[0].encrypts     ? "KINGPOST_ENCRYPT"
                                                                            : nullptr;
    if (difference != nullptr && hosts.hosts() > 1) {
      throw_error(Failure::conflict(0, rank, "init", difference));
    }
  }
}

net::Key key_for(const net::Key& secret, const std::vector<RankInfo>& infos) {
  std::string nonces;
  for (const RankInfo& info : infos) nonces += info.nonce;
  return net::derive(secret, nonces);
}

net::Key proof_of(const net::Key& key, int rank, RankAddresses contact) {
  contact.proof = {};
  return net::derive(key, text("addresses ", rank, " ", encode(std::move(contact))));
}

bool has_ended(const RankInfo& other, const RankInfo& own) {
  if (other.scope != own.scope || other.process_space != own.process_space ||
      own.process_space == 0)
    return false;
  const Descriptor process(static_cast<int>(syscall(SYS_pidfd_open, other.process, 0)));
  if (!process) return errno == ESRCH;
  pollfd end = {process.get(), POLLIN, 0};
  return poll(&end, 1, 0) == 1;
}

}  // namespace kingpost::detail
