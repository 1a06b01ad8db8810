#include "tuning/link_model.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iomanip>

#include "base/text.hpp"
#include "net/envelope.hpp"

namespace kingpost::detail {
namespace {

/// When every host talks to all others at once, each doubling of them costs this share of the rate.
constexpr double contention = 0.03;
/// A step within a host, as over NVLink.
constexpr double local_latency_seconds = 4e-6;
constexpr double local_bytes_per_second = 300e9;

constexpr std::array<const char*, 5> exchange_names = {"", "one-shot", "two-shot", "ring", "tree"};

}  // namespace

DataType partial_type(DataType type, Order order, bool has_lone_ranks) {
  if (has_lone_ranks) return type;
  // bfloat16 has float32's range, so its partial sums lose digits but do not overflow.
  if (type == DataType::bfloat16 && order == Order::any) return type;
  return type <= DataType::float8_e5m2 && type != DataType::float64 ? DataType::float32 : type;
}

Order order_of_hosts(DataType type, DataType partial, Order order) {
  return partial == partial_type(type, Order::any) ? order : Order::rank;
}

int rails_for(std::size_t partial_bytes, int fewest_ranks) {
  return static_cast<int>(
      std::clamp<std::size_t>(partial_bytes / least_slice_bytes, 1, fewest_ranks));
}

double modelled_seconds(ExchangePlan exchange, const RailLoad& load, const LinkModel& link) {
  const double others = load.hosts - 1;
  const double partial = static_cast<double>(load.partial_bytes) / link.bytes_per_second;
  const double result = static_cast<double>(load.result_bytes) / link.bytes_per_second;
  const double crowding = 1 + contention * std::log2(others);
  const double to_all = link.latency_seconds + others * link.message_seconds;
  const double to_one = link.latency_seconds + link.message_seconds;
  const double shards = others / load.hosts * (partial + result);
  switch (exchange) {
    case ExchangePlan::one_shot:
      return to_all + others * partial * crowding;
    case ExchangePlan::two_shot:
      return 2 * to_all + shards * crowding;
    case ExchangePlan::ring:
      return 2 * others * to_one + shards;
    default:
      return std::bit_width(static_cast<unsigned>(load.hosts - 1)) *
             (2 * to_one + partial + result);
  }
}

ExchangePlan choose_exchange(const RailLoad& load, const LinkModel& link, ExchangePlan forced) {
  const ExchangePlan last = load.order == Order::any ? ExchangePlan::tree : ExchangePlan::two_shot;
  if (forced != ExchangePlan::automatic && forced <= last) return forced;
  ExchangePlan best = ExchangePlan::one_shot;
  for (const ExchangePlan exchange :
       {ExchangePlan::two_shot, ExchangePlan::ring, ExchangePlan::tree}) {
    if (exchange <= last &&
        modelled_seconds(exchange, load, link) < modelled_seconds(best, load, link)) {
      best = exchange;
    }
  }
  return best;
}

std::string describe_model(int ranks_per_host, bool rdma, DataType type, Order order) {
  if (ranks_per_host < 1 || ranks_per_host > max_ranks) {
    refuse("ranks a host: ", ranks_per_host, " is not from 1 to ", max_ranks);
  }
  if (type >= DataType::bits8) refuse<InvalidType>("type: ", name_of(type), " cannot be reduced");
  const LinkModel& link = rdma ? rdma_link : tcp_link;
  std::string table = text("Modelled, not measured: microseconds for an all-reduce of ",
                           name_of(type), ", order ", order == Order::any ? "any" : "rank",
                           ".\nEach rank has a link of ", link.bytes_per_second / 1e9, " GB/s and ",
                           link.latency_seconds * 1e6, " us (", rdma ? "RDMA" : "TCP", "), and ",
                           local_bytes_per_second / 1e9, " GB/s within its host.\n\nranks hosts");
  constexpr std::array<int, 5> size_shifts = {10, 15, 20, 25, 30};
  for (const char* const size : {"1 KiB", "32 KiB", "1 MiB", "32 MiB", "1 GiB"}) {
    table += text(std::setw(19), size);
  }
  for (int hosts = 2; hosts * ranks_per_host <= max_job_ranks; hosts *= 2) {
    table += text("\n", std::setw(5), hosts * ranks_per_host, std::setw(6), hosts);
    for (const int shift : size_shifts) {
      const std::size_t bytes = std::size_t{1} << shift;
      const DataType partial = partial_type(type, order, ranks_per_host == 1);
      const std::size_t partial_bytes = bytes / size_of(type) * size_of(partial);
      const int rails = rails_for(partial_bytes, ranks_per_host);
      const RailLoad load = {hosts, partial_bytes / rails, bytes / rails,
                             order_of_hosts(type, partial, order)};
      const ExchangePlan exchange = choose_exchange(load, link);
      const double within = static_cast<double>(partial_bytes + bytes) * (ranks_per_host - 1) /
                            ranks_per_host / local_bytes_per_second;
      // The two levels overlap, chunk by chunk.
      const double seconds =
          2 * local_latency_seconds + std::max(within, modelled_seconds(exchange, load, link));
      table += text(std::setw(10), std::llround(seconds * 1e6), " ", std::setw(8),
                    exchange_names[static_cast<int>(exchange)]);
    }
  }
  return table + "\n";
}

}  // namespace kingpost::detail
