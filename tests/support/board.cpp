#include "support/board.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <limits>
#include <system_error>

#include "support/clock.hpp"
#include "support/text.hpp"

namespace kingpost::test {
namespace {

constexpr int gone = std::numeric_limits<int>::max();
constexpr int most_reported_failures = 4;

template <std::size_t Capacity>
struct FixedText {
  std::array<char, Capacity> characters;

  void assign(const std::string& value) {
    characters[value.copy(characters.data(), Capacity - 1)] = '\0';
  }
  [[nodiscard]] std::string value() const { return characters.data(); }
};

}  // namespace

/// All zeros is its initial state.
struct Board::Shared {
  struct PerRank {
    std::atomic<int> meetings;
    std::atomic<int> failure_number;
    FixedText<1024> activity;
    FixedText<3072> failure;
  };
  struct Entry {
    std::atomic<bool> ready;
    FixedText<256> key;
    FixedText<8192> value;
  };

  std::atomic<std::uint64_t> progress;
  std::atomic<int> failure_count;
  std::atomic<int> entry_count;
  std::array<PerRank, max_ranks> ranks;
  std::array<Entry, 512> entries;
};

Board::Board(int ranks, std::optional<int> inherited)
    : ranks_(ranks), descriptor_(inherited ? *inherited : memfd_create("test-board", 0)) {
  void* memory = MAP_FAILED;
  if (ftruncate(descriptor_, sizeof(Shared)) == 0) {
    memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor_, 0);
  }
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "test board");
  shared_ = static_cast<Shared*>(memory);
}

Board::~Board() {
  munmap(shared_, sizeof(Shared));
  close(descriptor_);
}

void Board::meet(int rank) { await(++shared_->ranks[rank].meetings); }

void Board::leave_together(int rank) {
  leave(rank);
  await(gone);
}

void Board::await(int meeting) const {
  for (int peer = 0; peer < ranks_; ++peer) {
    while (shared_->ranks[peer].meetings < meeting && shared_->failure_count == 0) {
      sleep_seconds(200e-6);
    }
  }
  if (shared_->failure_count != 0) throw Stopped();
}

void Board::leave(int rank) { shared_->ranks[rank].meetings = gone; }

bool Board::has_left(int rank) const { return shared_->ranks[rank].meetings == gone; }

void Board::note(int rank, const std::string& activity) {
  shared_->ranks[rank].activity.assign(activity);
  // Relaxed, so that notes order nothing and hide no race from ThreadSanitizer.
  shared_->progress.fetch_add(1, std::memory_order_relaxed);
}

std::uint64_t Board::progress() const { return shared_->progress.load(std::memory_order_relaxed); }

std::string Board::activities() const {
  std::string lines;
  for (int rank = 0; rank < ranks_; ++rank) {
    lines += text("rank ", rank, has_left(rank) ? " has left after: " : " is in: ",
                  shared_->ranks[rank].activity.value(), "\n");
  }
  return lines;
}

void Board::fail(int rank, const std::string& message) {
  Shared::PerRank& slot = shared_->ranks[rank];
  if (slot.failure_number != 0) return;
  slot.failure.assign(message);
  slot.failure_number = ++shared_->failure_count;
}

std::string Board::failures() const {
  std::string report;
  const int count = std::min(shared_->failure_count.load(), most_reported_failures);
  for (int number = 1; number <= count; ++number) {
    for (int rank = 0; rank < ranks_; ++rank) {
      const Shared::PerRank& slot = shared_->ranks[rank];
      if (slot.failure_number != number) continue;
      report += text("rank ", rank, " of ", ranks_, " in [", slot.activity.value(), "]:\n",
                     slot.failure.value(), "\n");
    }
  }
  return report;
}

void Board::set(const std::string& key, const std::string& value) {
  Shared::Entry& entry = shared_->entries.at(shared_->entry_count++);
  entry.key.assign(key);
  entry.value.assign(value);
  entry.ready = true;
}

std::optional<std::string> Board::get(const std::string& key) {
  for (int index = 0; index < shared_->entry_count; ++index) {
    const Shared::Entry& entry = shared_->entries.at(index);
    if (entry.ready && entry.key.value() == key) return entry.value.value();
  }
  return std::nullopt;
}

}  // namespace kingpost::test
