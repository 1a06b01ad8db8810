#include "nccl_api.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>

namespace kingpost::bench {

NcclApi::NcclApi(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw std::invalid_argument(std::string("cannot load NCCL: ") + dlerror() +
                                "; install nvidia-nccl-cu13 with pip, or give --nccl PATH");
  }
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
  };
  const auto need = [&](auto& function, const char* name) {
    find(function, name);
    if (function == nullptr) {
      throw std::invalid_argument(path + " is no recent NCCL: it lacks " + name);
    }
  };

  decltype(&ncclGetVersion) get_version = nullptr;
  need(get_version, "ncclGetVersion");
  need(error_string, "ncclGetErrorString");
  need(last_error, "ncclGetLastError");
  need(init_all, "ncclCommInitAll");
  need(unique_id, "ncclGetUniqueId");
  need(init_rank, "ncclCommInitRank");
  need(destroy, "ncclCommDestroy");
  need(async_error, "ncclCommGetAsyncError");
  need(group_start, "ncclGroupStart");
  need(group_end, "ncclGroupEnd");
  need(all_reduce, "ncclAllReduce");
  need(reduce_scatter, "ncclReduceScatter");
  need(all_gather, "ncclAllGather");
  need(broadcast, "ncclBroadcast");
  need(reduce, "ncclReduce");
  need(send, "ncclSend");
  need(recv, "ncclRecv");
  find(all_to_all, "ncclAlltoAll");
  find(gather, "ncclGather");
  find(scatter, "ncclScatter");
  find(allocate, "ncclMemAlloc");
  find(free, "ncclMemFree");
  find(register_window, "ncclCommWindowRegister");
  find(deregister_window, "ncclCommWindowDeregister");
  expect(get_version(&version));
}

void NcclApi::expect(ncclResult_t status) const {
  if (status == ncclSuccess) return;
  throw std::runtime_error(std::string("NCCL: ") + error_string(status) + ". " +
                           last_error(nullptr));
}

std::string NcclApi::version_text() const {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

ncclDataType_t NcclApi::code_of(DataType type) {
  return static_cast<ncclDataType_t>(std::ranges::find(nccl::data_types, type) -
                                     nccl::data_types.begin());
}

ncclRedOp_t NcclApi::code_of(Op op) {
  return static_cast<ncclRedOp_t>(std::ranges::find(nccl::ops, op) - nccl::ops.begin());
}

}  // namespace kingpost::bench
