#include "net/data_channel.hpp"

#include <algorithm>
#include <cstring>

namespace kingpost::detail::net {
namespace {

/// After this much a lane takes a rendezvous, which bounds what a receiver must hold for it.
constexpr std::size_t eager_limit = std::size_t{2} << 20;
constexpr std::size_t least_charge = 1024;
constexpr std::size_t spare_limit = 16;

std::uint64_t place_of(std::uint64_t peer, std::uint64_t lane, std::uint64_t sequence) {
  return (sequence * lane_count + lane) * max_job_ranks + peer;
}

}  // namespace

DataChannel::DataChannel(std::unique_ptr<Worker> worker, std::vector<std::string> addresses,
                         std::vector<int> host_of, int rank, bool has_rdma)
    : worker_(std::move(worker)),
      host_of_(std::move(host_of)),
      rank_(rank),
      has_rdma_(has_rdma),
      peers_(host_of_.size()) {
  worker_->introduce(std::move(addresses), *this);
}

std::shared_ptr<Transfer> DataChannel::send(int peer, int lane, const Tag& label, const void* data,
                                            std::size_t bytes, bool direct) {
  Lane& own = peers_[peer].lanes[lane];
  auto transfer = std::make_shared<Transfer>();
  transfer->peer = peer;
  transfer->envelope = {.source = static_cast<std::uint32_t>(rank_),
                        .lane = static_cast<std::uint8_t>(lane),
                        .sequence = own.sends++,
                        .words = label.words()};
  transfer->data = const_cast<void*>(data);
  transfer->bytes = bytes;

  Protocol protocol = has_rdma_ ? Protocol::either : Protocol::eager;
  own.eager_bytes += std::max(bytes, least_charge);
  if (direct || own.eager_bytes > eager_limit) {
    protocol = Protocol::rendezvous;
    own.eager_bytes = 0;
  }
  ++peers_[peer].pieces_sent;
  if (host_of_[peer] != host_of_[rank_]) bytes_sent_ += sizeof(Envelope) + bytes;
  worker_->send(transfer, protocol);
  return transfer;
}

std::shared_ptr<Transfer> DataChannel::receive(int peer, int lane, const Tag& label, void* data,
                                               std::size_t bytes, bool direct) {
  auto transfer = std::make_shared<Transfer>();
  transfer->peer = peer;
  transfer->envelope.words = label.words();
  transfer->data = data;
  transfer->bytes = bytes;
  const std::uint64_t place = place_of(peer, lane, peers_[peer].lanes[lane].receives++);
  const auto entry = early_.extract(place);
  if (!entry) {
    posted_.emplace(place, Posted{transfer, direct});
    return transfer;
  }
  Early& early = entry.mapped();
  const bool is_claim = early.claim != nullptr;
  const Incoming incoming = {early.envelope, early.bytes,
                             is_claim ? early.claim : early.copy.data(), is_claim};
  if (!deliver({transfer, direct}, incoming) && is_claim) worker_->drop(early.claim);
  if (!is_claim && spare_.size() < spare_limit) spare_.push_back(std::move(early.copy));
  return transfer;
}

void DataChannel::receive_into(FixedBuffers buffers) {
  const std::scoped_lock lock(rooms_mutex_);
  rooms_ = std::move(buffers);
}

std::shared_ptr<std::byte[]> DataChannel::room_for(std::size_t bytes) {
  if (bytes < least_handed_over_bytes) return nullptr;
  const std::scoped_lock lock(rooms_mutex_);
  return rooms_.take();
}

bool DataChannel::arrive(const Incoming& incoming) {
  const Envelope& envelope = incoming.envelope;
  Peer& peer = peers_[envelope.source];
  const std::uint64_t place = place_of(envelope.source, envelope.lane, envelope.sequence);
  const auto entry = envelope.kind == Kind::piece ? posted_.find(place) : posted_.end();
  // A peer that keeps to the limit is never further ahead, and never repeats a number.
  const std::uint64_t lead = envelope.sequence - peer.lanes[envelope.lane].receives;
  if (entry == posted_.end() && (envelope.kind != Kind::piece ||
                                 lead > 4 * eager_limit / least_charge || early_.contains(place))) {
    ++incidents_.refused;
    return false;
  }
  ++peer.pieces_arrived;
  compare(envelope);
  if (entry != posted_.end()) return deliver(posted_.extract(entry).mapped(), incoming);

  Early& early = early_[place] = {envelope, incoming.bytes, nullptr, {}};
  if (incoming.is_claim) {
    early.claim = incoming.data;
    return true;
  }
  if (!spare_.empty()) {
    early.copy = std::move(spare_.back());
    spare_.pop_back();
  }
  const auto* const payload = static_cast<const char*>(incoming.data);
  early.copy.assign(payload, payload + incoming.bytes);
  return false;
}

bool DataChannel::deliver(const Posted& posted, const Incoming& incoming) {
  const Envelope& envelope = incoming.envelope;
  Transfer& transfer = *posted.transfer;
  const bool may_be_shorter = Tag::of(envelope.words).plain_bytes != 0;
  if (envelope.words != transfer.envelope.words || incoming.bytes > transfer.bytes ||
      (incoming.bytes < transfer.bytes && !may_be_shorter) ||
      (posted.direct && !incoming.is_claim)) {
    transfer.unexpected = envelope.words;
    transfer.state = Transfer::State::unlike;
    return false;
  }
  transfer.bytes = incoming.bytes;
  if (incoming.is_claim) {
    worker_->fetch(incoming.data, posted.transfer);
    return true;
  }
  if (incoming.bytes != 0) std::memcpy(transfer.data, incoming.data, incoming.bytes);
  transfer.state = Transfer::State::done;
  return false;
}

void DataChannel::begin(std::uint64_t epoch, std::uint64_t digest) {
  current_ = {epoch, digest};
  for (const auto& [place, early] : early_) compare(early.envelope);
}

void DataChannel::compare(const Envelope& envelope) {
  const Tag label = Tag::of(envelope.words);
  if (label.epoch == current_.epoch && label.digest != current_.digest)
    mismatched_peer_ = envelope.source;
}

void DataChannel::shut() {
  if (!worker_) return;
  for (const auto& [place, early] : early_) {
    if (early.claim != nullptr) worker_->drop(early.claim);
  }
  early_.clear();
  worker_.reset();
  posted_.clear();
}

}  // namespace kingpost::detail::net
