// Vocabulary shared by the host API and the kernels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kingpost {

/// The most ranks that a communicator has on one host, and on all its hosts.
inline constexpr int max_ranks = 72;
inline constexpr int max_job_ranks = 1024;

enum class DataType : std::uint8_t {
  bfloat16,
  float16,
  float32,
  float64,
  float8_e4m3,
  float8_e5m2,
  int8,
  uint8,
  int32,
  uint32,
  int64,
  uint64,
  // Opaque elements of the given width: they can be moved but not reduced.
  bits8,
  bits16,
  bits32,
  bits64,
  bits128,
};

enum class Op : std::uint8_t { sum, avg, prod, min, max };

/// `rank` adds in ascending rank order. `any` permits a plan to add in another order.
enum class Order : std::uint8_t { rank, any };

enum class Operation : std::uint8_t {
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  broadcast,
  reduce,
  gather,
  scatter,
  barrier,
  send,
  recv,
  exchange,
  all_reduce_rms_norm,
  sequence_to_heads,
  heads_to_sequence,
  all_gather_last_axis,
  /// One that a kernel declares for itself.
  custom,
  moe_route,
  moe_dispatch,
  moe_combine,
  moe_sync_weights,
  moe_reduce_gradients,
};

constexpr std::size_t size_of(DataType type) {
  switch (type) {
    case DataType::float8_e4m3:
    case DataType::float8_e5m2:
    case DataType::int8:
    case DataType::uint8:
    case DataType::bits8:
      return 1;
    case DataType::bfloat16:
    case DataType::float16:
    case DataType::bits16:
      return 2;
    case DataType::float32:
    case DataType::int32:
    case DataType::uint32:
    case DataType::bits32:
      return 4;
    case DataType::float64:
    case DataType::int64:
    case DataType::uint64:
    case DataType::bits64:
      return 8;
    case DataType::bits128:
      return 16;
  }
  return 0;
}

/// The enumerator's spelling, or "unknown".
const char* name_of(DataType type);
const char* name_of(Op op);
const char* name_of(Operation operation);

}  // namespace kingpost
