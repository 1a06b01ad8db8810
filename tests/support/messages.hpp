// Sends generated data, and compares what arrives.
#pragma once

#include <list>
#include <vector>

#include "support/rank.hpp"

namespace kingpost::test {

/// One rank's ends of a set of messages. Every rank adds every message, in the same order.
class Messages {
 public:
  explicit Messages(Rank& rank) : rank_(rank) {}

  void add(int from, int to, std::size_t count, DataType type = DataType::bits8,
           Place place = Place::ordinary) {
    const std::uint64_t seed = rank_.next_seed();
    if (rank_.index() != from && rank_.index() != to) return;
    const Bytes contents = Data{type, seed}.of_rank(from, 0, count);
    if (rank_.index() == from) {
      sent_.emplace_back(rank_.memory(place), type, contents, seed % 3);
      sends.push_back({sent_.back().array(), to});
    }
    if (rank_.index() == to) {
      received_.emplace_back(rank_.memory(place), type, count, seed % 5);
      recvs.push_back({received_.back().array(), from});
      expected_.push_back(contents);
    }
  }

  void exchange() {
    rank_.note(text("exchange of ", sends.size(), " sends and ", recvs.size(), " receives"));
    rank_.comm().exchange(sends, recvs, rank_.on_stream());
  }

  /// A call for each message: receives first.
  void one_by_one(Lane lane = Lane::first) {
    rank_.note(text(recvs.size(), " receives and then ", sends.size(), " sends"));
    for (const Recv& recv : recvs) rank_.comm().recv(recv.array, recv.peer, rank_.on_stream(lane));
    for (const Send& send : sends) rank_.comm().send(send.array, send.peer, rank_.on_stream(lane));
  }

  void verify() {
    rank_.finish();
    std::size_t index = 0;
    for (const Buffer& buffer : received_) {
      buffer.expect(expected_[index], text("receive ", index, ", from rank ", recvs[index].peer));
      buffer.write(Bytes(expected_[index].size(), junk));
      ++index;
    }
  }

  std::vector<Send> sends;
  std::vector<Recv> recvs;

 private:
  Rank& rank_;
  std::list<Buffer> sent_;
  std::list<Buffer> received_;
  std::vector<Bytes> expected_;
};

}  // namespace kingpost::test
