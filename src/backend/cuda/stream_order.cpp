#include "backend/cuda/stream_order.hpp"

#include <algorithm>
#include "base/deadline.hpp"

namespace kingpost::detail {

/// No stream has it.
constexpr std::uint64_t detour_id = ~std::uint64_t{0};

StreamUse StreamUse::of(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &id), "use the stream");
  if (status != cudaStreamCaptureStatusNone)
    return {stream, reinterpret_cast<std::uintptr_t>(stream), id + 1};
  check(cudaStreamGetId(stream, &id), "use the stream");
  return {stream, id, 0};
}

SideStream::SideStream(const Gpu& gpu) : gpu_(gpu) {
  const BesideCapture guard(gpu_);
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a CUDA stream");
}

SideStream::~SideStream() {
  const BesideCapture guard(gpu_);
  cudaStreamDestroy(stream_);
}

Event::Event() {
  check(driver().current_context(&gpu_.context), "create a CUDA event");
  const BesideCapture guard(gpu_);
  check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create a CUDA event");
}

Event::~Event() {
  const BesideCapture guard(gpu_);
  cudaEventDestroy(event_);
}

void Event::order(cudaStream_t earlier, cudaStream_t later) const {
  check(cudaEventRecord(event_, earlier), "order two streams");
  check(cudaStreamWaitEvent(later, event_, 0), "order two streams");
}

StreamOrder::StreamOrder(int lanes, std::function<void()> on_stall)
    : plain_(lanes), captured_(lanes), on_stall_(std::move(on_stall)) {}

StreamUse StreamOrder::begin(StreamUse use, std::span<const int> lanes, const SideStream* detour) {
  if (detour != nullptr && (use.stream == nullptr || use.stream == cudaStreamLegacy)) {
    detour->follow(use.stream);
    use = {detour->stream(), detour_id, 0};
  }
  const Mark* awaited = nullptr;
  for (const int lane : lanes) {
    const Mark* const mark = marks_for(use).last[lane];
    if (mark != nullptr && mark != awaited && mark->use.capture_id == use.capture_id &&
        mark->use.stream_id != use.stream_id) {
      check(cudaStreamWaitEvent(use.stream, mark->event.get(), 0), "order a call after the last");
      awaited = mark;
    }
  }
  return use;
}

void StreamOrder::end(const StreamUse& use, std::span<const int> lanes) {
  if (lanes.empty()) return;
  auto& [all, last] = marks_for(use);
  for (const int lane : lanes) {
    if (last[lane] != nullptr) --last[lane]->lanes;
  }
  Mark& mark = *std::ranges::find(all, 0, &Mark::lanes);
  mark.use = use;
  mark.lanes = static_cast<int>(lanes.size());
  for (const int lane : lanes) last[lane] = &mark;
  check(cudaEventRecord(mark.event.get(), use.stream), "record a call's end");
  if (use.stream_id == detour_id) wait_idle();
}

void StreamOrder::wait_idle() const {
  const BesideCapture guard(plain_.all.front().event.gpu());
  Backoff backoff;
  for (const Mark& mark : plain_.all) {
    while (mark.lanes != 0) {
      const cudaError_t state = cudaEventQuery(mark.event.get());
      if (state == cudaSuccess) break;
      if (state != cudaErrorNotReady) check(state, "wait for the GPU");
      if (backoff.pause()) on_stall_();
    }
  }
}

}  // namespace kingpost::detail
