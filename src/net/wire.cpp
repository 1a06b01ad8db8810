#include "net/wire.hpp"

#include <algorithm>
#include <cstring>

namespace kingpost::detail::net {
namespace {

/// After this much a lane takes a rendezvous, which bounds what a receiver must hold for it.
constexpr std::size_t unbidden_limit = std::size_t{2} << 20;
constexpr std::size_t least_charge = 1024;
constexpr std::size_t spare_limit = 16;

std::uint64_t place_of(std::uint64_t peer, std::uint64_t lane, std::uint64_t sequence) {
  return (sequence * lane_count + lane) * max_job_ranks + peer;
}

}  // namespace

Wire::Wire(std::unique_ptr<Worker> worker, std::vector<std::string> addresses, const Key& key,
           const HostMap& hosts, int rank, bool has_rdma)
    : worker_(std::move(worker)),
      key_(key),
      hosts_(hosts),
      rank_(rank),
      has_rdma_(has_rdma),
      peers_(hosts.ranks()) {
  worker_->introduce(std::move(addresses), *this);
}

std::shared_ptr<Transit> Wire::send(int peer, int lane, const Label& label, const void* data,
                                    std::size_t bytes, bool direct) {
  Lane& own = peers_[peer].lanes[lane];
  auto transit = std::make_shared<Transit>();
  transit->peer = peer;
  transit->envelope = {.key = key_,
                       .source = static_cast<std::uint32_t>(rank_),
                       .lane = static_cast<std::uint8_t>(lane),
                       .sequence = own.sends++,
                       .words = label.words()};
  transit->data = const_cast<void*>(data);
  transit->bytes = bytes;

  Protocol protocol = has_rdma_ ? Protocol::either : Protocol::eager;
  own.unbidden_bytes += std::max(bytes, least_charge);
  if (direct || own.unbidden_bytes > unbidden_limit) {
    protocol = Protocol::rendezvous;
    own.unbidden_bytes = 0;
  }
  ++peers_[peer].pieces_sent;
  if (hosts_.host_of(peer) != hosts_.host_of(rank_)) bytes_sent_ += sizeof(Envelope) + bytes;
  worker_->send(transit, protocol);
  return transit;
}

std::shared_ptr<Transit> Wire::receive(int peer, int lane, const Label& label, void* data,
                                       std::size_t bytes, bool direct) {
  auto transit = std::make_shared<Transit>();
  transit->peer = peer;
  transit->envelope.words = label.words();
  transit->data = data;
  transit->bytes = bytes;
  const std::uint64_t place = place_of(peer, lane, peers_[peer].lanes[lane].receives++);
  const auto entry = early_.extract(place);
  if (!entry) {
    posted_.emplace(place, Posted{transit, direct});
    return transit;
  }
  Early& early = entry.mapped();
  const bool is_claim = early.claim != nullptr;
  const Arrival arrival = {{}, early.bytes, is_claim ? early.claim : early.copy.data(), is_claim};
  if (!deliver({transit, direct}, early.envelope, arrival) && is_claim) worker_->drop(early.claim);
  if (!is_claim && spare_.size() < spare_limit) spare_.push_back(std::move(early.copy));
  return transit;
}

bool Wire::arrive(const Arrival& arrival) {
  const auto envelope = parse_envelope(arrival.header, arrival.bytes, key_, hosts_.ranks());
  if (!envelope || envelope->kind != Kind::piece) {
    ++refused_;
    return false;
  }
  Peer& peer = peers_[envelope->source];
  const std::uint64_t place = place_of(envelope->source, envelope->lane, envelope->sequence);
  ++peer.pieces_arrived;
  compare(*envelope);
  if (const auto entry = posted_.extract(place)) return deliver(entry.mapped(), *envelope, arrival);

  // A peer that keeps to the limit is never further ahead, and never repeats a number.
  const std::uint64_t lead = envelope->sequence - peer.lanes[envelope->lane].receives;
  if (lead > 4 * unbidden_limit / least_charge || early_.contains(place)) {
    ++refused_;
    return false;
  }
  Early& early = early_[place] = {*envelope, arrival.bytes, nullptr, {}};
  if (arrival.is_claim) {
    early.claim = arrival.data;
    return true;
  }
  if (!spare_.empty()) {
    early.copy = std::move(spare_.back());
    spare_.pop_back();
  }
  const auto* const payload = static_cast<const char*>(arrival.data);
  early.copy.assign(payload, payload + arrival.bytes);
  return false;
}

bool Wire::deliver(const Posted& posted, const Envelope& envelope, const Arrival& arrival) {
  Transit& transit = *posted.transit;
  if (envelope.words != transit.envelope.words || arrival.bytes != transit.bytes ||
      (posted.direct && !arrival.is_claim)) {
    transit.unexpected = envelope.words;
    transit.state = Transit::State::unlike;
    return false;
  }
  if (arrival.is_claim) {
    worker_->fetch(arrival.data, posted.transit);
    return true;
  }
  if (arrival.bytes != 0) std::memcpy(transit.data, arrival.data, arrival.bytes);
  transit.state = Transit::State::done;
  return false;
}

void Wire::begin(std::uint64_t epoch, std::uint64_t digest) {
  current_ = {epoch, digest};
  for (const auto& [place, early] : early_) compare(early.envelope);
}

void Wire::compare(const Envelope& envelope) {
  const Label label = Label::of(envelope.words);
  if (label.epoch == current_.epoch && label.digest != current_.digest)
    dissenter_ = envelope.source;
}

void Wire::shut() {
  if (!worker_) return;
  for (const auto& [place, early] : early_) {
    if (early.claim != nullptr) worker_->drop(early.claim);
  }
  early_.clear();
  worker_.reset();
  posted_.clear();
}

}  // namespace kingpost::detail::net
