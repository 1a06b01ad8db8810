// Picks how hosts exchange their partial sums. The links' figures are assumed, not measured.
#pragma once

#include <cstddef>
#include <string>

#include "base/settings.hpp"
#include "kingpost/communicator.hpp"

namespace kingpost::detail {

/// One rank's path to the other hosts.
struct LinkModel {
  double latency_seconds;
  /// What a rank spends on sending one message and receiving one.
  double message_seconds;
  double bytes_per_second;
};

inline constexpr LinkModel tcp_link = {15e-6, 8e-6, 2.5e9};
inline constexpr LinkModel rdma_link = {3e-6, 0.6e-6, 24e9};

/// What one rank of each host has to exchange.
struct RailLoad {
  int hosts;
  /// As partial sums, and as the finished result.
  std::size_t partial_bytes;
  std::size_t result_bytes;
  Order order;
};

double modelled_seconds(ExchangePlan exchange, const RailLoad& load, const LinkModel& link);
/// A forced exchange is taken if it keeps the order that the load asks for.
ExchangePlan choose_exchange(const RailLoad& load, const LinkModel& link,
                             ExchangePlan forced = ExchangePlan::automatic);

/// A slice shorter than this is not worth a rail of its own.
inline constexpr std::size_t least_slice_bytes = std::size_t{64} << 10;
/// How many of a host's ranks share the exchange of so many bytes.
int rails_for(std::size_t partial_bytes, int fewest_ranks);

/// The modelled times of an all-reduce from 2 hosts up to 1024 ranks, as a table to print.
std::string describe_model(int ranks_per_host, bool rdma, DataType type, Order order);

/// The type in which hosts hand each other partial results.
/// If every host has one rank, its partial result is that rank's input as it stands.
DataType partial_type(DataType type, Order order, bool has_lone_ranks = false);
/// Rings and trees round each partial sum to its type, which must be wide enough for that.
Order order_of_hosts(DataType type, DataType partial, Order order);

}  // namespace kingpost::detail
