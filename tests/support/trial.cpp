#include "support/trial.hpp"

#include <algorithm>

namespace kingpost::test {
namespace {

void overlay(Bytes& whole, std::size_t offset, const Bytes& part) {
  std::copy(part.begin(), part.end(), whole.data() + offset);
}

}  // namespace

Trial::Trial(Rank& rank, Communicator& comm, const Call& call, std::uint64_t seed)
    : rank_(rank),
      comm_(comm),
      call_(call),
      layout_(call, comm.rank(), comm.size()),
      data_{call.type, seed} {
  if (!shares_buffer()) x_.emplace(rank.memory(call.x_place), call.type, input(), call.x_shift);
  out_.emplace(rank.memory(call.out_place), call.type, output_before(), call.out_shift);
  if (call.counting != Counting::equal) offer_counts();
}

Trial::Trial(Rank& rank, const Call& call, std::uint64_t seed)
    : Trial(rank, rank.comm(), call, seed) {}

bool Trial::shares_buffer() const {
  return call_.in_place || call_.operation == Operation::broadcast;
}

bool Trial::x_lies_in_out() const { return layout_.x_count < layout_.out_count; }

Bytes Trial::input() const { return data_.of_rank(comm_.rank(), 0, layout_.x_count); }

Bytes Trial::output_before() const {
  if (shares_buffer() && !x_lies_in_out()) return input();
  const std::size_t width = size_of(call_.type);
  Bytes bytes(layout_.out_count * width, junk);
  if (shares_buffer()) overlay(bytes, layout_.own_offset * width, input());
  return bytes;
}

DataType Trial::count_type() const {
  return call_.counting == Counting::device32 ? DataType::int32 : DataType::int64;
}

Bytes Trial::count_bytes(const std::vector<std::int64_t>& values) const {
  return tabulate(count_type(), values.size(), [&](std::size_t i) { return values[i]; });
}

Counts Trial::offer(const std::vector<std::int64_t>& values) {
  if (call_.counting == Counting::host) return values;
  device_counts_.emplace_back(rank_.memory(), count_type(), count_bytes(values), values);
  return Counts::on_device(device_counts_.back().buffer.array());
}

void Trial::offer_counts() {
  if (call_.operation != Operation::all_to_all) {
    counts_ = offer(call_.counts);
    return;
  }
  pair_counts_.send_counts = offer(layout_.send_counts);
  if (call_.send_offsets) pair_counts_.send_offsets = offer(layout_.send_offsets);
  if (call_.recv_offsets) pair_counts_.recv_offsets = offer(layout_.recv_offsets);
  if (call_.learn_recv_counts) {
    learned_counts_.emplace(rank_.memory(), count_type(), comm_.size());
    pair_counts_.recv_counts_out = learned_counts_->array();
  } else {
    pair_counts_.recv_counts = offer(layout_.recv_counts);
  }
}

void Trial::reload(std::uint64_t seed) {
  data_.seed = seed;
  if (x_) x_->write(input());
  out_->write(output_before());
}

void Trial::reload(std::uint64_t seed, const std::vector<std::int64_t>& counts) {
  call_.counts = counts;
  layout_ = Layout(call_, comm_.rank(), comm_.size());
  for (const DeviceCounts& array : device_counts_) array.buffer.write(count_bytes(array.values));
  reload(seed);
}

void Trial::issue() { issue(rank_.on_stream()); }

void Trial::issue(CallOptions options) {
  rank_.note(call_.describe());
  plan_ = rank_.plan();
  options.max_blocks = call_.max_blocks;
  const std::size_t own = shares_buffer() ? layout_.own_offset : 0;
  const Array x = x_ ? x_->array() : out_->part(x_lies_in_out() ? own : 0, layout_.x_count);
  const Array out = out_->part(x_lies_in_out() ? 0 : own, layout_.out_count);
  const bool equal = call_.counting == Counting::equal;
  switch (call_.operation) {
    case Operation::all_reduce:
      return comm_.all_reduce(x, out, call_.op, options);
    case Operation::all_gather:
      return equal ? comm_.all_gather(x, out, options) : comm_.all_gather(x, out, counts_, options);
    case Operation::reduce_scatter:
      return equal ? comm_.reduce_scatter(x, out, call_.op, options)
                   : comm_.reduce_scatter(x, out, call_.op, counts_, options);
    case Operation::all_to_all:
      return equal ? comm_.all_to_all(x, out, options)
                   : comm_.all_to_all(x, out, pair_counts_, options);
    case Operation::broadcast:
      return comm_.broadcast(out, call_.root, options);
    case Operation::reduce:
      return comm_.reduce(x, out, call_.root, call_.op, options);
    case Operation::gather:
      return comm_.gather(x, out, call_.root, options);
    case Operation::scatter:
      return comm_.scatter(x, out, call_.root, options);
    default:
      return comm_.barrier(options);
  }
}

void Trial::verify() const {
  rank_.note(plan_, text("result of ", call_.describe(), ", seed ", data_.seed));
  const std::size_t start = shares_buffer() && !x_lies_in_out() ? layout_.own_offset : 0;
  Bytes want = output_before();
  for (const Layout::Piece& piece : layout_.pieces) {
    overlay(want, (start + piece.to) * size_of(call_.type),
            piece.source
                ? data_.of_rank(*piece.source, piece.from, piece.count)
                : data_.reduced(call_.op, comm_.size(), piece.from, piece.count, comm_.hosts()));
  }
  out_->expect(want, "out", call_.reduces() ? Compare::nans_alike : Compare::bits);
  if (x_) x_->expect(input(), "x");
  if (learned_counts_) learned_counts_->expect(count_bytes(layout_.recv_counts), "recv_counts_out");
}

void Trial::verify_poisoned() const {
  if (call_.operation == Operation::broadcast && comm_.rank() == call_.root) {
    return out_->expect(input(), "the root's x, which is no output");
  }
  out_->expect_poison();
  if (x_) x_->expect(input(), "x");
}

void check(Rank& rank, Communicator& comm, const Call& call, std::uint64_t seed) {
  Trial trial(rank, comm, call, seed);
  trial.issue();
  comm.synchronize();
  trial.verify();
}

void check(Rank& rank, const Call& call) { check(rank, rank.comm(), call, rank.next_seed()); }

}  // namespace kingpost::test
