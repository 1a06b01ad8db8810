// What the examples share: a thread and a stream for each rank, and buffers in windows.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>
#include <vector>

#include "kingpost/device.cuh"

namespace example {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

struct Rank {
  kingpost::Communicator& comm;
  cudaStream_t stream;
  std::vector<kingpost::Window> windows = {};

  /// Collective. A window that holds `value(0)` to `value(count - 1)`.
  template <class T, class Value>
  kingpost::Window window(std::size_t count, Value value) {
    std::vector<T> values(count);
    for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<T>(value(i));
    const kingpost::Window& made = windows.emplace_back(comm.window(count * sizeof(T)));
    check(cudaMemcpyAsync(made.data(), values.data(), made.bytes(), cudaMemcpyDefault, stream));
    check(cudaStreamSynchronize(stream));
    return made;
  }

  template <class T, class Value>
  T* buffer(std::size_t count, Value value) {
    return static_cast<T*>(window<T>(count, value).data());
  }

  /// Waits for the stream, and throws if a kernel's wait failed.
  template <class T>
  std::vector<T> read(const T* data, std::size_t count) const {
    check(cudaGetLastError());
    check(cudaStreamSynchronize(stream));
    comm.check();
    std::vector<T> values(count);
    check(cudaMemcpyAsync(values.data(), data, count * sizeof(T), cudaMemcpyDefault, stream));
    check(cudaStreamSynchronize(stream));
    return values;
  }

  template <class T, class Value>
  bool holds(const T* data, std::size_t count, Value value) const {
    const std::vector<T> values = read(data, count);
    for (std::size_t i = 0; i < count; ++i) {
      if (values[i] != static_cast<T>(value(i))) return false;
    }
    return true;
  }
};

/// Runs `body` on each rank, and returns a process's exit status: success if it was true on all.
/// The ranks go round the GPUs.
template <class Body>
int run(int ranks, Body body,
        const kingpost::Options& options = {.timeout = kingpost::Seconds(10)}) {
  // Ranks that share a GPU need these: see docs/settings.md.
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  if (kingpost::gpu_count() == 0) {
    std::puts("this example needs a GPU");
    return EXIT_SUCCESS;
  }
  std::vector<kingpost::Device> devices;
  devices.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    devices.push_back(kingpost::Device::cuda(rank % kingpost::gpu_count()));
  std::vector<kingpost::Communicator> comms = kingpost::local(devices, options);
  std::atomic<int> right = 0;
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (kingpost::Communicator& comm : comms) {
      threads.emplace_back([&] {
        Rank rank = {comm, nullptr};
        check(cudaSetDevice(comm.device().index()));
        check(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
        right += body(rank) ? 1 : 0;
      });
    }
  }
  std::printf("%d of %d ranks got the right result\n", right.load(), ranks);
  return right == ranks ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace example
