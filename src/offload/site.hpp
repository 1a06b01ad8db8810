#pragma once

struct CUevent_st;   // NOLINT(readability-identifier-naming): what cudaEvent_t points to.
struct CUstream_st;  // NOLINT(readability-identifier-naming): what cudaStream_t points to.

namespace kingpost::detail::offload {

/// Where a call runs: on a GPU's stream, or with `gpu` at -1 in the caller's thread.
struct Site {
  int gpu;
  CUstream_st* stream;
};

}  // namespace kingpost::detail::offload
