#include "engine/multihost/rails.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "base/rounding.hpp"
#include "engine/multihost/summation.hpp"

namespace kingpost::detail::multihost {
namespace {

/// One piece of a rail's slice, on one strand.
class Piece {
 public:
  Piece(const Summation& summation, const RailWork& work, int strand, std::size_t first,
        std::size_t count)
      : summation_(summation),
        context_(summation.context),
        combiner_(work.combiner),
        receiver_(work.receiver),
        strand_(strand),
        hosts_(context_.network.hosts().hosts()),
        own_(context_.network.host()),
        partial_(work.partial + combiner_.partial_bytes(first)),
        result_(work.result + combiner_.result_bytes(first)),
        count_(count) {}

  /// Everybody sends everything to all, and each adds for itself.
  Task one_shot() {
    for (int step = 1; step < hosts_; ++step) {
      if (receives(after(step))) send_partial(after(step), partial_, count_);
    }
    if (receives(own_)) {
      co_await gather_and_finish({0, count_});
    } else {
      co_await complete();
    }
  }

  /// Each host finishes one shard and hands it round.
  Task two_shot() {
    for (int step = 1; step < hosts_; ++step) {
      const Shard theirs = shard(after(step));
      send_partial(after(step), partial_ + combiner_.partial_bytes(theirs.first), theirs.count);
    }
    co_await gather_and_finish(shard(own_));
    for (int step = 1; step < hosts_; ++step) {
      if (receives(after(step))) send_result(after(step), shard(own_));
      if (receives(own_)) receive_result(after(step), shard(after(step)));
    }
    co_await complete();
  }

  /// Each shard goes round once to be added up, and once more as a result.
  Task ring() {
    const Summation::Inboxes inboxes = summation_.inboxes(strand_, 2, shard(0).count);
    const std::byte* outgoing = partial_ + combiner_.partial_bytes(shard(after(-1)).first);
    for (int step = 1; step < hosts_; ++step) {
      const Shard incoming = shard(after(-step - 1));
      std::byte* const inbox = inboxes[step % 2];
      send_partial(after(1), outgoing, shard(after(-step)).count);
      receive_partial(after(-1), inbox, incoming.count);
      co_await complete();
      co_await add(inbox, partial_ + combiner_.partial_bytes(incoming.first), inbox, incoming,
                   step == hosts_ - 1);
      outgoing = inbox;
    }
    for (int step = 1; step < hosts_; ++step) {
      send_result(after(1), shard(after(1 - step)));
      receive_result(after(-1), shard(after(-step)));
      co_await complete();
    }
  }

  /// Up a binomial tree to host 0, and down again.
  Task tree() {
    const Shard whole = {0, count_};
    const Summation::Inboxes inboxes = summation_.inboxes(strand_, 2, count_);
    // A host's children are those whose numbers add a bit below its lowest.
    const int lowest_bit =
        own_ == 0 ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(hosts_))) : own_ & -own_;
    const std::byte* total = partial_;
    for (int bit = 1; bit < lowest_bit && own_ + bit < hosts_; bit *= 2) {
      receive_partial(own_ + bit, inboxes[0], count_);
      co_await complete();
      co_await add(inboxes[0], total, inboxes[1], whole, own_ == 0 && 2 * bit >= hosts_);
      total = inboxes[1];
    }
    if (own_ != 0) {
      send_partial(own_ - lowest_bit, total, count_);
      co_await complete();
      receive_result(own_ - lowest_bit, whole);
      co_await complete();
    }
    for (int bit = lowest_bit / 2; bit >= 1; bit /= 2) {
      if (own_ + bit < hosts_) send_result(own_ + bit, whole);
    }
    co_await complete();
  }

 private:
  /// In elements.
  struct Shard {
    std::size_t first;
    std::size_t count;
  };

  [[nodiscard]] int after(int steps) const { return (own_ + steps + 2 * hosts_) % hosts_; }
  [[nodiscard]] bool receives(int host) const { return receiver_.value_or(host) == host; }

  [[nodiscard]] Shard shard(int host) const {
    const std::size_t most = divide_up(count_, hosts_);
    const std::size_t first = std::min(host * most, count_);
    return {first, std::min(most, count_ - first)};
  }

  [[nodiscard]] Path path(int host) const {
    return context_.path(context_.network.hosts().agent(context_.network.rank(), host), strand_);
  }

  [[nodiscard]] Array result_of(const Shard& part) const {
    return {result_ + combiner_.result_bytes(part.first), part.count, combiner_.result_type};
  }

  // These begin in `complete`.

  void send_partial(int host, const std::byte* data, std::size_t count) {
    transfers_.push_back(summation_.send(path(host), {data, count, combiner_.partial_type}));
  }
  void receive_partial(int host, std::byte* data, std::size_t count) {
    transfers_.push_back(summation_.receive(path(host), {data, count, combiner_.partial_type}));
  }
  void send_result(int host, const Shard& part) {
    transfers_.push_back(summation_.send(path(host), result_of(part)));
  }
  void receive_result(int host, const Shard& part) {
    transfers_.push_back(summation_.receive(path(host), result_of(part)));
  }

  Task complete() { return all(std::exchange(transfers_, {})); }

  /// The last sum goes to the result instead.
  Task add(std::byte* inbox, const std::byte* own, std::byte* sum, const Shard& part,
           bool is_last) const {
    return summation_.add({inbox, 0, 2, own, 1, is_last ? Parts::bytes_of(result_of(part)) : sum,
                           part.count, is_last});
  }

  Task gather_and_finish(Shard part) {
    return summation_.gather_and_finish(strand_, std::exchange(transfers_, {}),
                                        partial_ + combiner_.partial_bytes(part.first),
                                        Parts::bytes_of(result_of(part)), part.count);
  }

  const Summation& summation_;
  OpContext& context_;
  const Combiner& combiner_;
  std::optional<int> receiver_;
  int strand_;
  int hosts_;
  int own_;
  const std::byte* partial_;
  std::byte* result_;
  std::size_t count_;
  std::vector<Task> transfers_;
};

Task run_piece(const Summation& summation, const RailWork& work, int strand, std::size_t first,
               std::size_t count) {
  constexpr std::array by_exchange = {&Piece::one_shot, &Piece::two_shot, &Piece::ring,
                                      &Piece::tree};
  Piece piece(summation, work, strand, first, count);
  co_await (piece.*by_exchange[static_cast<int>(work.exchange) - 1])();
}

}  // namespace

Task run_on_rail(OpContext& context, const RailWork& work) {
  const int hosts = context.network.hosts().hosts();
  const bool has_shards =
      work.exchange == ExchangePlan::two_shot || work.exchange == ExchangePlan::ring;
  const std::size_t shards = has_shards ? hosts : 1;
  const Summation summation(context, work.combiner, work.inboxes,
                            work.combiner.partial_bytes(work.count) / shards);
  const PieceTask piece = [&](int strand, std::size_t first, std::size_t count) {
    return run_piece(summation, work, strand, first, count);
  };
  co_await in_strands(work.count, shards * summation.shard_count(), summation.strands(), piece);
}

}  // namespace kingpost::detail::multihost
