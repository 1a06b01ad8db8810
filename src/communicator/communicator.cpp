// A communicator's life apart from its calls: queries, errors and closing.
#include "communicator/rank.hpp"
#include "text.hpp"

namespace kingpost {

using detail::Engine;
using detail::Rank;

Communicator::Communicator(std::unique_ptr<Rank> rank) : rank_(std::move(rank)) {}
Communicator::Communicator(Communicator&&) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  if (this != &other) {
    close();
    rank_ = std::move(other.rank_);
  }
  return *this;
}

Communicator::~Communicator() { close(); }

Rank& Communicator::self() const {
  if (!rank_) throw Error("this communicator has been moved from");
  return *rank_;
}

int Communicator::rank() const { return self().index; }
int Communicator::size() const { return self().size; }
Device Communicator::device() const { return self().device; }
const std::string& Communicator::name() const { return self().name; }
int Communicator::max_blocks() const { return self().max_blocks; }
std::size_t Communicator::workspace_bytes() const { return self().workspace_bytes; }

void Communicator::synchronize() {
  const Rank::Use engine(self());
  engine->backend().wait_idle();
  engine->group().throw_if_failed();
}

void Communicator::check() const {
  self().observe([](Engine& engine) {
    const detail::Group& group = engine.group();
    group.throw_if_failed();
    // This does not halt the group: a last call that the dead rank completed may still be running.
    const detail::Board& board = group.page().board;
    for (int rank = 0; detail::load_acquire(&board.someone_left) != 0 && rank < group.size();
         ++rank) {
      if (detail::load_acquire(&board.entries[rank].presence) == detail::dead) {
        throw PeerLost(
            group.describe({detail::ErrorKind::lost, {}, "", describe_departure(board, rank)}),
            {rank});
      }
    }
  });
}

std::shared_ptr<const std::int64_t> Communicator::error_word() const {
  return self().observe([](Engine& engine) {
    const detail::Workspace& workspace = engine.workspace();
    return std::shared_ptr<const std::int64_t>(
        engine.region().base,
        reinterpret_cast<const std::int64_t*>(workspace.alarm(workspace.rank, 0)));
  });
}

void Communicator::abort() noexcept {
  if (rank_) rank_->abort();
}

void Communicator::close() noexcept {
  if (rank_) rank_->close();
}

Stats Communicator::stats() const {
  return self().observe([this](Engine& engine) {
    const detail::BoardEntry& entry = engine.group().page().board.entries[rank()];
    return Stats{engine.log().calls(), engine.log().bytes(), detail::load_acquire(&entry.stalls),
                 static_cast<double>(detail::load_acquire(&entry.stalled_ns)) / 1e9};
  });
}

std::vector<CallRecord> Communicator::recent_calls() const {
  return self().observe([](Engine& engine) { return engine.log().recent(); });
}

}  // namespace kingpost
