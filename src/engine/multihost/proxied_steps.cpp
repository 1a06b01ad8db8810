// A CPU's threads play the kernels' part, so that a GPU's protocol can be tested without one.
#include <algorithm>
#include <future>

#include "base/deadline.hpp"
#include "engine/multihost/kernel_steps.hpp"
#include "kingpost/detail/team.hpp"

namespace kingpost::detail::multihost {
namespace {

class ProxiedSteps final : public KernelSteps {
 public:
  ProxiedSteps(MultiHostGroup& network, LocalExecutor& local)
      : KernelSteps(network, local), network_(network), local_(local) {}

  Stream begin(const CallHead& head, std::span<const int> lanes) override {
    begin_call(lanes, head.max_blocks, false);
    return nullptr;
  }

  void end(std::span<const NamedBuffer> buffers, bool has_failed) override {
    seal({}, has_failed);
    if (!has_failed) return;
    await_proxy();
    local_.backend().poison({}, buffers);
  }

  // A failure must be thrown before `end`.

  void move(std::span<const Move> moves) override {
    KernelSteps::move(moves);
    flush();
  }

  void finish(int slot) override {
    KernelSteps::finish(slot);
    flush();
  }

  void exchange(NetworkOp op, const NearbyMessages& nearby) override {
    start_exchange(std::move(op), nearby != nullptr);
    nearby ? run_beside(network_, [this] { finish(0); }, nearby) : finish(0);
  }

  void wait_idle() override {}

 private:
  void launch(const Stage& stage) override { run(stage); }
  void launch(const SealingStage& stage) override { run(stage); }

  void run(const auto& stage) {
    const DefaultArithmetic arithmetic;
    StageScratch shared = {};
    if (!run_stage(ThreadTeam(0, 1), handle(), stage, shared) && stage.ending == Ending::none)
      fail();
  }

  void launch(std::span<const Move> moves, int /*blocks*/) override {
    const DefaultArithmetic arithmetic;
    for (const Move& move : moves) perform(0, 1, move);
  }

  void launch_service(int blocks) override {
    const auto run_block = [this] {
      const DefaultArithmetic arithmetic;
      ServiceScratch shared = {};
      std::array<std::byte, PackedBlock::room_bytes> warp = {};
      return run_service(ThreadTeam(0, 1), service(), shared, warp.data());
    };
    std::vector<std::future<bool>> others;
    while (std::ssize(others) + 1 < blocks)
      others.push_back(std::async(std::launch::async, run_block));
    bool has_ended = run_block();
    for (std::future<bool>& other : others) has_ended &= other.get();
    if (!has_ended) fail();
  }

  [[noreturn]] void fail() {
    await_proxy();
    network_.throw_failure();
  }

  /// For a communicator that has failed. No op touches a buffer afterwards.
  void await_proxy() const {
    for (Backoff backoff; load_acquire(&handle().shared->queue.failed) == 0;) backoff.pause();
  }

  MultiHostGroup& network_;
  LocalExecutor& local_;
};

}  // namespace

std::unique_ptr<Steps> make_proxied_steps(MultiHostGroup& network, LocalExecutor& local) {
  return std::make_unique<ProxiedSteps>(network, local);
}

}  // namespace kingpost::detail::multihost
