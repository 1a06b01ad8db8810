// What ranks say to each other before they have a communicator. tests/fuzz feeds each parser
// arbitrary bytes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/settings.hpp"
#include "job/failure.hpp"
#include "net/envelope.hpp"
#include "net/key.hpp"

namespace kingpost::detail {

/// A rank's answer to the server's challenge.
struct JoinRequest {
  std::uint16_t version = net::network_version;
  int rank = 0;
  int size = 0;
  /// The same in every call of one process to one meeting.
  net::Key identity = {};
  net::Key nonce = {};
  net::Key proof = {};
};

void fields(auto& codec, JoinRequest& request) {
  codec(request.version);
  codec(request.rank, max_job_ranks - 1);
  codec(request.size, max_job_ranks);
  fields(codec, request.identity);
  fields(codec, request.nonce);
  fields(codec, request.proof);
}

/// What the server sends.
struct ServerMessage {
  enum class Kind : std::uint8_t { challenge, welcome, refusal, part, absent, lost, call_again };
  Kind kind = Kind::challenge;
  /// The challenge, or the server's own proof.
  net::Key key = {};
  std::vector<int> ranks = {};
  /// A refusal's cause.
  std::string cause = {};
  /// What one rank gave to the round. They come in rank order.
  std::string part = {};
};
inline constexpr std::size_t part_limit = 3 * net::address_limit;

void fields(auto& codec, ServerMessage& message) {
  codec(message.kind, ServerMessage::Kind::call_again);
  fields(codec, message.key);
  codec.ranks(message.ranks);
  codec.words(message.cause, 256);
  codec(message.part, part_limit);
}

/// The first round: where a rank is, and what it asks for.
struct RankInfo {
  std::uint16_t version = net::network_version;
  int size = 0;
  /// Ranks with the same identity count as one host, and must then have the same scope.
  std::string identity;
  std::string scope;
  std::string host_name;
  std::string nonce;
  net::Key proof;
  int process = 0;
  /// The PID namespace, or 0 if it is unknown.
  std::uint64_t process_space = 0;
  bool on_gpu = false;
  bool is_proxied = false;
  ExchangePlan exchange = ExchangePlan::automatic;
  Transport transport = Transport::automatic;
  bool encrypts = true;
  std::uint64_t descriptor_limit = 0;
  /// 0 without a limit.
  std::uint64_t workspace_bytes = 0;
};

void fields(auto& codec, RankInfo& info) {
  codec(info.version);
  codec(info.size, max_job_ranks);
  codec(info.identity, 512);
  codec(info.scope, 256);
  codec.words(info.host_name, 64);
  codec.words(info.nonce, 32);
  fields(codec, info.proof);
  codec(info.process);
  codec(info.process_space);
  codec(info.on_gpu);
  codec(info.is_proxied);
  codec(info.exchange, ExchangePlan::tree);
  codec(info.transport, Transport::ucx);
  codec(info.encrypts);
  codec(info.descriptor_limit);
  codec(info.workspace_bytes);
}

/// The second round, if the job spans hosts: how to reach a rank.
struct RankAddresses {
  /// What kept the rank from getting them, if anything did.
  Failure problem;
  Transport transport = Transport::tcp;
  /// Each holds a public key.
  std::string data_address;
  std::string control_address;
  int max_blocks = 0;
  bool has_rdma = false;
  bool has_gpudirect = false;
  net::Key proof;
};

void fields(auto& codec, RankAddresses& contact) {
  fields(codec, contact.problem);
  codec(contact.transport, Transport::ucx);
  codec(contact.data_address, net::address_limit);
  codec(contact.control_address, net::address_limit);
  codec(contact.max_blocks, 255);
  codec(contact.has_rdma);
  codec(contact.has_gpudirect);
  fields(codec, contact.proof);
}

}  // namespace kingpost::detail
