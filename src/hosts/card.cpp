#include "hosts/card.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "bootstrap/courier.hpp"
#include "bootstrap/group.hpp"
#include "text.hpp"

namespace kingpost::detail::hosts {
namespace {

using net::Card;

std::uint64_t process_space() {
  struct stat space = {};
  return stat("/proc/self/ns/pid", &space) == 0 ? space.st_ino : 0;
}

std::string machine_name() {
  std::array<char, 65> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

net::Key proof_of(const net::Key& secret, int rank, Card card) {
  card.proof = {};
  return net::derive(secret, text("card ", rank, " ", net::encode(std::move(card))));
}

}  // namespace

Card own_card(const net::Meeting& meeting, bool on_gpu, const Options& options,
              const HostSettings& settings) {
  Card card = {
      .size = meeting.size,
      .identity = options.host.empty() ? "machine " + socket_scope() : "label " + options.host,
      .scope = socket_scope(),
      .host_name = options.host.empty() ? machine_name() : options.host,
      .nonce = random_token(),
      .proof = {},
      .process = getpid(),
      .process_space = process_space(),
      .on_gpu = on_gpu,
      .exchange = settings.exchange,
      .workspace_bytes =
          options.workspace_bytes ? std::max<std::size_t>(*options.workspace_bytes, 1) : 0};
  card.proof = proof_of(meeting.secret, meeting.rank, card);
  return card;
}

std::vector<Card> swap_cards(net::Meeting& meeting, const Card& own) {
  std::vector<Card> cards(meeting.size);
  meeting.gather(net::encode(own), [&](int rank, const std::string& part) {
    const std::optional<Card> card = net::decode<Card>(part, meeting.size);
    if (!card || card->version != net::network_version) {
      throw Error(text("init: rank ", rank, " runs another version of Kingpost"), {rank});
    }
    if (card->proof != proof_of(meeting.secret, rank, *card)) {
      throw Error(text("init: rank ", rank, " has another KINGPOST_TOKEN than rank ", meeting.rank),
                  {rank});
    }
    if (card->size != meeting.size) {
      throw CallMismatch(text("init: rank ", meeting.rank, " was given ", meeting.size,
                              " ranks, but rank ", rank, " expects ", card->size),
                         {std::min(rank, meeting.rank), std::max(rank, meeting.rank)});
    }
    cards[rank] = *card;
  });
  return cards;
}

void check_cards(const std::vector<Card>& cards, const net::HostMap& hosts) {
  for (int rank = 0; rank < hosts.ranks(); ++rank) {
    const Card& card = cards[rank];
    const std::vector<int>& neighbours = hosts.members(hosts.host_of(rank));
    if (card.scope != cards[neighbours[0]].scope) {
      throw Error(text("init: ranks ", neighbours[0], " and ", rank, " both count as host \"",
                       card.host_name,
                       "\", but do not share a machine and a network namespace; "
                       "give them different values of KINGPOST_HOST_ID"),
                  {neighbours[0], rank});
    }
    if (neighbours.size() > max_ranks) {
      refuse("size: a host has 1 to ", max_ranks, " ranks, not ", neighbours.size());
    }
    const char* const difference = card.on_gpu != cards[0].on_gpu       ? "the kind of device"
                                   : card.exchange != cards[0].exchange ? "KINGPOST_EXCHANGE"
                                                                        : nullptr;
    if (difference != nullptr && hosts.hosts() > 1) {
      throw CallMismatch(text("init: ranks 0 and ", rank, " disagree on ", difference), {0, rank});
    }
  }
}

net::Key key_for(const net::Key& secret, const std::vector<Card>& cards) {
  std::string nonces;
  for (const Card& card : cards) nonces += card.nonce;
  return net::derive(secret, nonces);
}

bool has_ended(const Card& other, const Card& own) {
  if (other.scope != own.scope || other.process_space != own.process_space ||
      own.process_space == 0)
    return false;
  const Descriptor process(static_cast<int>(syscall(SYS_pidfd_open, other.process, 0)));
  if (!process) return errno == ESRCH;
  pollfd end = {process.get(), POLLIN, 0};
  return poll(&end, 1, 0) == 1;
}

}  // namespace kingpost::detail::hosts
