#include <cuda_runtime_api.h>

#include <chrono>
#include <stdexcept>
#include <type_traits>

#include "executor.hpp"
#include "gpu_kernels.hpp"

namespace kingpost::bench {
namespace {

void expect(cudaError_t status, const std::string& action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error("CUDA could not " + action + ": " + cudaGetErrorString(status));
}

template <class Handle>
using Shared = std::shared_ptr<std::remove_pointer_t<Handle>>;

Shared<cudaStream_t> make_stream(Device device) {
  create_context(device);
  cudaStream_t stream = nullptr;
  expect(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return {stream, cudaStreamDestroy};
}

Shared<cudaEvent_t> make_event() {
  cudaEvent_t event = nullptr;
  expect(cudaEventCreate(&event), "create an event");
  return {event, cudaEventDestroy};
}

class GpuExecutor final : public Executor {
 public:
  GpuExecutor(Device device, bool cold, bool eager)
      : eager_(eager),
        stream_(make_stream(device)),
        start_(make_event()),
        stop_(make_event()),
        eviction_bytes_(cold ? gpu_facts(device).eviction_bytes : 0) {
    wrong_ = allocate(sizeof(Tally));
    set_bytes(wrong_.get(), 0, sizeof(Tally));
    if (cold) {
      zeros_ = allocate(eviction_bytes_);
      set_bytes(zeros_.get(), 0, eviction_bytes_);
    }
    wait();
  }

  [[nodiscard]] CUstream_st* stream() const override { return stream_.get(); }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    void* data = nullptr;
    expect(cudaMalloc(&data, bytes), "allocate " + std::to_string(bytes) + " bytes");
    return {data, cudaFree};
  }

  void upload(void* target, const void* source, std::size_t bytes) override {
    copy(target, source, bytes, cudaMemcpyHostToDevice);
  }

  void download(void* target, const void* source, std::size_t bytes) override {
    copy(target, source, bytes, cudaMemcpyDeviceToHost);
  }

  void poison(void* data, std::size_t bytes) override { set_bytes(data, 0xff, bytes); }

  void fill(const Region& region, const Pattern& pattern) override {
    launch_fill(region, pattern, stream());
    expect(cudaGetLastError(), "fill a buffer");
  }

  void check(const Region& region, const Pattern& pattern) override {
    launch_check(region, pattern, static_cast<Tally*>(wrong_.get()), stream());
    expect(cudaGetLastError(), "check a buffer");
  }

  std::uint64_t take_wrong() override {
    Tally wrong = 0;
    copy(&wrong, wrong_.get(), sizeof wrong, cudaMemcpyDeviceToHost);
    set_bytes(wrong_.get(), 0, sizeof wrong);
    wait();
    return wrong;
  }

  void delay(Seconds length) override {
    launch_spin(static_cast<std::uint64_t>(1e9 * length.count()), stream());
  }

  void record_batches(int calls, const std::function<void(int)>& call) override {
    if (eager_) {
      issue_batch_ = [this, calls, &call](int batch) {
        issue(batch * calls, (batch + 1) * calls, call);
      };
      return;
    }
    issue_batch_ = [this](int batch) {
      expect(cudaGraphLaunch((batch == 0 ? warm_up_ : timed_).get(), stream()), "launch a graph");
    };
    warm_up_ = capture(0, calls, call);
    timed_ = cold() ? capture(calls, 2 * calls, call) : warm_up_;
    // Uploading waits until both captures are over, because it uses the stream.
    expect(cudaGraphUpload(warm_up_.get(), stream()), "upload a graph");
    if (cold()) expect(cudaGraphUpload(timed_.get(), stream()), "upload a graph");
    wait();
  }

  void get_ready() override {
    if (cold()) {
      launch_evict(zeros_.get(), eviction_bytes_, stream());
      expect(cudaGetLastError(), "empty the cache");
    }
    wait();
  }

  Seconds time_batch() override {
    issue_batch_(0);
    expect(cudaEventRecord(start_.get(), stream()), "record an event");
    issue_batch_(1);
    expect(cudaEventRecord(stop_.get(), stream()), "record an event");
    wait();
    float milliseconds = 0;
    expect(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "read a time");
    return std::chrono::duration<double, std::milli>(milliseconds);
  }

  void drop_batches() override {
    warm_up_.reset();
    timed_.reset();
  }

  void wait() override { expect(cudaStreamSynchronize(stream()), "finish a stream's work"); }

 private:
  [[nodiscard]] bool cold() const { return zeros_ != nullptr; }

  void set_bytes(void* data, int value, std::size_t bytes) const {
    expect(cudaMemsetAsync(data, value, bytes, stream()), "set memory");
  }

  void copy(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind) {
    expect(cudaMemcpyAsync(target, source, bytes, kind, stream()), "copy memory");
    wait();
  }

  void issue(int first, int last, const std::function<void(int)>& call) const {
    for (int number = first; number < last; ++number) {
      if (cold()) launch_plain(zeros_.get(), stream());
      call(number);
    }
  }

  Shared<cudaGraphExec_t> capture(int first, int last, const std::function<void(int)>& call) {
    expect(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "begin a capture");
    issue(first, last, call);
    expect(cudaGetLastError(), "capture a kernel");
    cudaGraph_t graph = nullptr;
    expect(cudaStreamEndCapture(stream(), &graph), "end a capture");
    const Shared<cudaGraph_t> owner(graph, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    expect(cudaGraphInstantiate(&executable, graph, 0), "instantiate a graph");
    return {executable, cudaGraphExecDestroy};
  }

  bool eager_;
  Shared<cudaStream_t> stream_;
  Shared<cudaEvent_t> start_;
  Shared<cudaEvent_t> stop_;
  std::size_t eviction_bytes_;
  std::shared_ptr<void> wrong_;
  std::shared_ptr<void> zeros_;
  Shared<cudaGraphExec_t> warm_up_;
  Shared<cudaGraphExec_t> timed_;
  /// Batch 0 is the warm-up.
  std::function<void(int)> issue_batch_;
};

}  // namespace

std::unique_ptr<Executor> make_gpu_executor(Device device, bool cold, bool eager) {
  return std::make_unique<GpuExecutor>(device, cold, eager);
}

GpuFacts gpu_facts(Device device) {
  cudaDeviceProp properties{};
  expect(cudaGetDeviceProperties(&properties, device.index()), "describe " + device.to_string());
  GpuFacts facts{properties.name, 2 * static_cast<std::size_t>(properties.l2CacheSize), 0, 0};
  expect(cudaDriverGetVersion(&facts.driver_version), "read the driver's version");
  expect(cudaRuntimeGetVersion(&facts.runtime_version), "read the runtime's version");
  return facts;
}

void create_context(Device device) {
  expect(cudaSetDevice(device.index()), "select " + device.to_string());
}

}  // namespace kingpost::bench
