// Times the same calls through a Communicator and through NCCL's interface, on two ranks that share
// GPU 0. docs/nccl.md has the method and the figures.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>

#include "kingpost/kingpost.hpp"
#include "nccl/api.hpp"

namespace {

using namespace kingpost;

constexpr int ranks = 2;
constexpr int calls = 200;
constexpr int rounds = 21;
constexpr std::size_t most_bytes = std::size_t{8} << 20;

void check(cudaError_t result) {
  if (result != cudaSuccess) throw Error(cudaGetErrorString(result));
}

void check(ncclResult_t result) {
  if (result != ncclSuccess) throw Error(ncclGetLastError(nullptr));
}

using Issue = std::function<void(int rank)>;
std::array<cudaStream_t, ranks> streams;

/// Microseconds that the host spends in a call.
double time_host(const Issue& issue) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls * ranks; ++i) issue(i % ranks);
  const Seconds taken = std::chrono::steady_clock::now() - start;
  check(cudaDeviceSynchronize());
  return taken.count() * 1e6 / (calls * ranks);
}

/// Microseconds a call on the GPU, in the second of two replays of a graph.
double time_gpu(const Issue& issue) {
  std::array<cudaGraphExec_t, ranks> graphs = {};
  for (int rank = 0; rank < ranks; ++rank) {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(streams[rank], cudaStreamCaptureModeGlobal));
    for (int i = 0; i < calls; ++i) issue(rank);
    check(cudaStreamEndCapture(streams[rank], &graph));
    check(cudaGraphInstantiate(&graphs[rank], graph, 0));
    check(cudaGraphUpload(graphs[rank], streams[rank]));
    check(cudaGraphDestroy(graph));
  }
  std::array<cudaEvent_t, 2> ends = {};
  for (cudaEvent_t& end : ends) check(cudaEventCreate(&end));
  check(cudaDeviceSynchronize());
  for (cudaEvent_t end : ends) {
    for (int rank = 0; rank < ranks; ++rank) check(cudaGraphLaunch(graphs[rank], streams[rank]));
    check(cudaEventRecord(end, streams[0]));
  }
  check(cudaDeviceSynchronize());
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, ends[0], ends[1]));
  for (cudaEvent_t end : ends) check(cudaEventDestroy(end));
  for (cudaGraphExec_t graph : graphs) check(cudaGraphExecDestroy(graph));
  return milliseconds * 1e3 / calls;
}

/// Prints the medians of rounds in which the two take turns.
void compare(const char* name, const Issue& native, const Issue& layered) {
  std::printf("%-34s", name);
  for (const auto time : {time_gpu, time_host}) {
    std::array<std::array<double, rounds>, 2> samples = {};
    for (int round = 0; round < rounds; ++round) {
      samples[0][round] = time(native);
      samples[1][round] = time(layered);
    }
    for (auto& sorted : samples) std::ranges::sort(sorted);
    const double before = samples[0][rounds / 2];
    const double after = samples[1][rounds / 2];
    std::printf(" | %7.2f %7.2f %+6.2f", before, after, after - before);
  }
  std::printf("\n");
  std::fflush(stdout);
}

void measure() {
  std::vector<Communicator> own = local(ranks, Device::cuda(0), {.timeout = Seconds(10)});
  std::array<ncclComm*, ranks> comms = {};
  check(ncclCommInitAll(comms.data(), ranks, std::array<int, ranks>().data()));
  std::array<float*, ranks> x = {};
  std::array<float*, ranks> out = {};
  for (int rank = 0; rank < ranks; ++rank) {
    check(cudaStreamCreateWithFlags(&streams[rank], cudaStreamNonBlocking));
    check(ncclMemAlloc(reinterpret_cast<void**>(&x[rank]), 2 * most_bytes));
    check(cudaMemset(x[rank], 0x3c, 2 * most_bytes));
    out[rank] = x[rank] + most_bytes / sizeof(float);
  }
  check(cudaDeviceSynchronize());

  std::size_t count = 256;
  const auto on = [](int r) { return CallOptions{.stream = streams[r]}; };
  const Issue native_sum = [&](int r) {
    own[r].all_reduce({x[r], count}, {out[r], count}, Op::sum, on(r));
  };
  const auto layered_sum = [&](ncclRedOp_t op, int r) {
    check(ncclAllReduce(x[r], out[r], count, ncclFloat32, op, comms[r], streams[r]));
  };
  const Issue plain_sum = [&](int r) { layered_sum(ncclSum, r); };
  const auto grouped = [](const Issue& issue) {
    return [issue](int r) {
      check(ncclGroupStart());
      issue(r);
      check(ncclGroupEnd());
    };
  };
  const Issue native_broadcast = [&](int r) { own[r].broadcast({x[r], count}, 0, on(r)); };
  const auto broadcast_to = [&](const std::array<float*, ranks>& to) {
    return [&](int r) {
      check(ncclBroadcast(x[r], to[r], count, ncclFloat32, 0, comms[r], streams[r]));
    };
  };

  std::printf("%-34s | GPU: C++    NCCL  added | host: C++   NCCL  added\n", "microseconds a call");
  compare("all-reduce, 1 KiB", native_sum, plain_sum);
  compare("the same in a group", native_sum, grouped(plain_sum));
  compare(
      "all-gather, 1 KiB a rank",
      [&](int r) { own[r].all_gather({x[r], count}, {out[r], ranks * count}, on(r)); },
      [&](int r) { check(ncclAllGather(x[r], out[r], count, ncclFloat32, comms[r], streams[r])); });
  compare(
      "send and receive, 1 KiB",
      [&](int r) {
        const Send send = {{x[r], count}, 1 - r};
        const Recv recv = {{out[r], count}, 1 - r};
        own[r].exchange({&send, 1}, {&recv, 1}, on(r));
      },
      grouped([&](int r) {
        check(ncclSend(x[r], count, ncclFloat32, 1 - r, comms[r], streams[r]));
        check(ncclRecv(out[r], count, ncclFloat32, 1 - r, comms[r], streams[r]));
      }));
  compare("broadcast in place, 1 KiB", native_broadcast, broadcast_to(x));
  compare("broadcast out of place", native_broadcast, broadcast_to(out));
  std::array<ncclRedOp_t, ranks> halving = {};
  const float half = 0.5F;
  for (int r = 0; r < ranks; ++r) {
    check(ncclRedOpCreatePreMulSum(&halving[r], &half, ncclFloat32, ncclScalarHostImmediate,
                                   comms[r]));
  }
  compare("pre-multiplied all-reduce, 1 KiB", native_sum,
          [&](int r) { layered_sum(halving[r], r); });

  count = most_bytes / sizeof(float);
  compare("all-reduce, 8 MiB", native_sum, plain_sum);
  std::array<ncclWindow*, ranks> windows = {};
  check(ncclGroupStart());
  for (int r = 0; r < ranks; ++r) {
    check(ncclCommWindowRegister(comms[r], x[r], 2 * most_bytes, &windows[r], 1));
  }
  check(ncclGroupEnd());
  compare("the same, a window for NCCL alone", native_sum, plain_sum);

  for (int r = 0; r < ranks; ++r) {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(comms[r], &state));
    check(state);
    own[r].check();
  }
}

}  // namespace

int main() {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  try {
    measure();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
