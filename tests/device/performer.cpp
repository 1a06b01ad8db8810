#include "device/performer.hpp"

#ifdef KINGPOST_TEST_CUDA
#include <cuda_runtime_api.h>
#endif

#include <bit>

namespace kingpost::test {
namespace {

constexpr std::size_t step_limit = 1024;

Repertoire repertoire_of(Verb verb) {
  return verb == Verb::reduce_typed ? Repertoire::types
         : verb >= Verb::all_reduce ? Repertoire::collectives
                                    : Repertoire::primitives;
}

#ifdef KINGPOST_TEST_CUDA
const void* kernel_of(Repertoire repertoire, Cast cast) {
  return std::array{primitives_kernel, collectives_kernel,
                    types_kernel}[static_cast<int>(repertoire)](cast);
}

void load_script_kernels(const Backend& backend) {
  std::vector<Cast> casts = primitive_casts(backend);
  casts.push_back({TeamKind::warps_beyond_the_block});
  for (const Repertoire repertoire :
       {Repertoire::primitives, Repertoire::collectives, Repertoire::types}) {
    for (const Cast cast : casts) {
      cudaFuncAttributes attributes = {};
      EXPECT_EQ(cudaFuncGetAttributes(&attributes, kernel_of(repertoire, cast)), cudaSuccess);
    }
  }
}

void launch_script(Repertoire repertoire, Cast cast, Script script, cudaStream_t stream) {
  void* argument = &script;
  // Rows of the block are not whole warps.
  EXPECT_EQ(cudaLaunchKernel(kernel_of(repertoire, cast), dim3(script.blocks), dim3(16, 4, 2),
                             &argument, 0, stream),
            cudaSuccess);
}
#else
void load_script_kernels(const Backend& /*backend*/) {}
void launch_script(Repertoire /*repertoire*/, Cast /*cast*/, Script /*script*/,
                   CUstream_st* /*stream*/) {
  ADD_FAILURE() << "this build has no CUDA";
}
#endif

}  // namespace

std::vector<Cast> primitive_casts(const Backend& backend) {
  std::vector<Cast> casts = {{TeamKind::thread}};
  for (const TeamKind team : {TeamKind::warp, TeamKind::warps, TeamKind::block}) {
    for (const AtomChoice atom : {AtomChoice::usual, AtomChoice::cp_async, AtomChoice::bulk}) {
      if (backend.gpu) casts.push_back({team, atom});
    }
  }
  return casts;
}

std::vector<Cast> collective_casts(const Backend& backend) {
  if (!backend.gpu) return {{TeamKind::thread}};
  return {{TeamKind::warp}, {TeamKind::warps, AtomChoice::bulk}, {TeamKind::block}};
}

Performer::Performer(Rank& rank, std::size_t channel_bytes)
    : rank_(rank),
      channels_(rank.comm().channels(channel_count, channel_bytes)),
      steps_(rank.memory(), DataType::bits8, step_limit * sizeof(Step)),
      outcomes_(rank.memory(), DataType::uint64, step_limit) {
  handle = channels_.handle();
  if (rank.backend().gpu) load_script_kernels(rank.backend());
  rank.meet();
}

std::function<void()> Performer::prepare(Cast cast, const std::vector<Steps>& blocks) {
  Steps steps;
  for (const Steps& block : blocks) steps.insert(steps.end(), block.begin(), block.end());
  step_count_ = steps.size();
  EXPECT_LE(step_count_, step_limit);
  rank_.note(text("team ", static_cast<int>(cast.team), ", atom ", static_cast<int>(cast.atom),
                  ", first verb ", static_cast<int>(steps[0].verb), " of ", steps[0].count,
                  " elements"));
  rank_.engine().upload(static_cast<std::byte*>(steps_.array().data),
                        std::as_bytes(std::span(steps)));
  rank_.engine().upload(static_cast<std::byte*>(outcomes_.array().data),
                        Bytes(step_count_ * sizeof(std::uint64_t)));
  const Script script = {handle, static_cast<const Step*>(steps_.array().data),
                         static_cast<int>(blocks[0].size()), static_cast<int>(blocks.size()),
                         outcomes_.span<std::uint64_t>().data()};
  return [this, cast, script, repertoire = repertoire_of(steps[0].verb)] {
    if (rank_.backend().gpu) {
      launch_script(repertoire, cast, script, rank_.on_stream().stream);
    } else {
      perform_on_cpu(repertoire, script);
    }
  };
}

void Performer::launch(Cast cast, const std::vector<Steps>& blocks, int replays) {
  const std::function<void()> start = prepare(cast, blocks);
  // Under compute-sanitizer, a rank's upload can wait for a peer's kernel.
  rank_.meet();
  const std::function<void()> play = replays == 0 ? start : rank_.capture(start);
  for (int round = 0; round < std::max(replays, 1); ++round) play();
}

std::vector<Status> Performer::attempt_alone(Cast cast, const Steps& steps) {
  prepare(cast, {steps})();
  return statuses();
}

std::vector<Status> Performer::statuses() {
  std::vector<std::uint64_t> outcomes(step_count_);
  rank_.engine().download(std::as_writable_bytes(std::span(outcomes)),
                          static_cast<std::byte*>(outcomes_.array().data));
  std::vector<Status> result;
  for (const std::uint64_t outcome : outcomes) {
    EXPECT_TRUE(std::has_single_bit(outcome) && outcome != bystanders_held_up)
        << "step " << result.size() << " ended as " << std::hex << outcome;
    result.push_back(static_cast<Status>(std::countr_zero(outcome)));
  }
  return result;
}

std::vector<Status> Performer::attempt(Cast cast, const Steps& steps) {
  launch(cast, {steps});
  return statuses();
}

void Performer::expect_success() {
  const std::vector<Status> all = statuses();
  rank_.comm().check();
  for (const Status status : all) EXPECT_STREQ(name_of(status), "ok");
}

void Performer::perform(Cast cast, const Steps& steps) {
  launch(cast, {steps});
  expect_success();
}

TestWindow::TestWindow(Rank& rank, std::size_t bytes)
    : rank_(rank), window_(rank.comm().window(bytes)) {
  clear();
}

void TestWindow::write(const Bytes& contents) const {
  rank_.meet();
  rank_.engine().upload(static_cast<std::byte*>(window_.data()), contents);
  rank_.meet();
}

void TestWindow::expect(Bytes start, DataType type) const {
  Bytes got(window_.bytes());
  rank_.engine().download(got, static_cast<const std::byte*>(window_.data()));
  start.resize(got.size(), junk);
  expect_elements(type, got, start, "the window", Compare::nans_alike);
}

}  // namespace kingpost::test
