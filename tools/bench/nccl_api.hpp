// The part of NCCL's C interface that the benchmark uses, loaded at run time.
#pragma once

#include <string>

#include "kingpost/types.hpp"
#include "nccl/api.hpp"

namespace kingpost::bench {

struct NcclApi {
  /// Throws std::invalid_argument if `path` is no usable NCCL. The library is never unloaded.
  explicit NcclApi(const std::string& path);

  /// Throws for any status but success.
  void expect(ncclResult_t status) const;
  [[nodiscard]] std::string version_text() const;

  static ncclDataType_t code_of(DataType type);
  static ncclRedOp_t code_of(Op op);

  /// 10000 * major + 100 * minor + patch.
  int version = 0;

  decltype(&ncclGetErrorString) error_string = nullptr;
  decltype(&ncclGetLastError) last_error = nullptr;
  decltype(&ncclCommInitAll) init_all = nullptr;
  decltype(&ncclGetUniqueId) unique_id = nullptr;
  decltype(&ncclCommInitRank) init_rank = nullptr;
  decltype(&ncclCommDestroy) destroy = nullptr;
  decltype(&ncclCommGetAsyncError) async_error = nullptr;
  decltype(&ncclGroupStart) group_start = nullptr;
  decltype(&ncclGroupEnd) group_end = nullptr;
  decltype(&ncclAllReduce) all_reduce = nullptr;
  decltype(&ncclReduceScatter) reduce_scatter = nullptr;
  decltype(&ncclAllGather) all_gather = nullptr;
  decltype(&ncclBroadcast) broadcast = nullptr;
  decltype(&ncclReduce) reduce = nullptr;
  decltype(&ncclSend) send = nullptr;
  decltype(&ncclRecv) recv = nullptr;

  // These are null in older versions.
  decltype(&ncclAlltoAll) all_to_all = nullptr;
  decltype(&ncclGather) gather = nullptr;
  decltype(&ncclScatter) scatter = nullptr;
  decltype(&ncclMemAlloc) allocate = nullptr;
  decltype(&ncclMemFree) free = nullptr;
  decltype(&ncclCommWindowRegister) register_window = nullptr;
  decltype(&ncclCommWindowDeregister) deregister_window = nullptr;
};

}  // namespace kingpost::bench
