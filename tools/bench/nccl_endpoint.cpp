#include "nccl_endpoint.hpp"

#include <algorithm>
#include <stdexcept>

#include "program.hpp"

namespace kingpost::bench {
namespace {

class NcclEndpoint final : public Endpoint {
 public:
  NcclEndpoint(const NcclApi& api, ncclComm* comm) : api_(api), comm_(comm, api.destroy) {}

  [[nodiscard]] std::string library() const override { return "nccl"; }
  [[nodiscard]] bool connects_lazily() const override { return true; }

  void* window(std::size_t bytes) override {
    void* data = nullptr;
    api_.expect(api_.allocate(&data, bytes));
    memory_.emplace_back(data, api_.free);
    ncclWindow* handle = nullptr;
    api_.expect(api_.register_window(comm(), data, bytes, &handle, nccl::symmetric_window));
    windows_.emplace_back(handle, [this](ncclWindow* window) {
      if (window != nullptr) api_.deregister_window(comm(), window);
    });
    return data;
  }

  [[nodiscard]] std::vector<std::string> variants(const Collective& collective) const override {
    const auto send_recv_and = [](bool native) {
      std::vector<std::string> names = {"send_recv"};
      if (native) names.emplace_back("native");
      return names;
    };
    switch (collective.operation) {
      case Operation::all_gather:
        return collective.variable_counts ? send_recv_and(true)
                                          : std::vector<std::string>{"native"};
      case Operation::all_to_all:
        return send_recv_and(!collective.variable_counts && api_.all_to_all != nullptr);
      case Operation::gather:
        return send_recv_and(api_.gather != nullptr);
      case Operation::scatter:
        return send_recv_and(api_.scatter != nullptr);
      case Operation::exchange:
        return send_recv_and(false);
      default:
        return {"native"};
    }
  }

  void select(const std::string& variant) override { native_ = variant == "native"; }

  void issue(const Call& call) override {
    if (native_ && !call.work.shape.collective.variable_counts) {
      api_.expect(issue_single(call));
      return;
    }
    api_.expect(api_.group_start());
    if (native_) {
      issue_for_each_root(call);
    } else {
      issue_pairs(call);
    }
    api_.expect(api_.group_end());
  }

  void check() override {
    ncclResult_t status = ncclSuccess;
    api_.expect(api_.async_error(comm(), &status));
    api_.expect(status);
  }

 private:
  [[nodiscard]] ncclComm* comm() const { return comm_.get(); }

  [[nodiscard]] ncclResult_t issue_single(const Call& call) const {
    const Shape& shape = call.work.shape;
    const std::size_t count = shape.count();
    const ncclDataType_t type = NcclApi::code_of(shape.type);
    const ncclRedOp_t op = NcclApi::code_of(shape.op);
    switch (shape.collective.operation) {
      case Operation::all_reduce:
        return api_.all_reduce(call.input, call.output, count, type, op, comm(), call.stream);
      case Operation::all_gather:
        return api_.all_gather(call.input, call.output, count, type, comm(), call.stream);
      case Operation::reduce_scatter:
        return api_.reduce_scatter(call.input, call.output, count, type, op, comm(), call.stream);
      case Operation::all_to_all:
        return api_.all_to_all(call.input, call.output, count, type, comm(), call.stream);
      case Operation::broadcast:
        return api_.broadcast(call.output, call.output, count, type, root, comm(), call.stream);
      case Operation::reduce:
        return api_.reduce(call.input, call.output, count, type, op, root, comm(), call.stream);
      case Operation::gather:
        return api_.gather(call.input, call.output, count, type, root, comm(), call.stream);
      default:
        return api_.scatter(call.input, call.output, count, type, root, comm(), call.stream);
    }
  }

  /// NCCL has no variable counts: each part becomes a reduction or a broadcast of its own.
  void issue_for_each_root(const Call& call) const {
    const Shape& shape = call.work.shape;
    const ncclDataType_t type = NcclApi::code_of(shape.type);
    if (shape.collective.reduces()) {
      for (const Part& part : call.work.sends) {
        api_.expect(api_.reduce(call.source(part), call.output, part.count, type,
                                NcclApi::code_of(shape.op), part.peer, comm(), call.stream));
      }
    } else {
      for (const Part& part : call.work.recvs) {
        api_.expect(api_.broadcast(call.input, call.target(part), part.count, type, part.peer,
                                   comm(), call.stream));
      }
    }
  }

  void issue_pairs(const Call& call) const {
    const ncclDataType_t type = NcclApi::code_of(call.work.shape.type);
    for (const Part& part : call.work.sends) {
      api_.expect(api_.send(call.source(part), part.count, type, part.peer, comm(), call.stream));
    }
    for (const Part& part : call.work.recvs) {
      api_.expect(api_.recv(call.target(part), part.count, type, part.peer, comm(), call.stream));
    }
  }

  const NcclApi& api_;
  // Windows go first, then their memory, then the communicator.
  std::shared_ptr<ncclComm> comm_;
  std::vector<std::shared_ptr<void>> memory_;
  std::vector<std::shared_ptr<ncclWindow>> windows_;
  bool native_ = true;
};

void set_nccl_variables(const Settings& settings) {
  const bool tuned = settings.nccl_settings == "tuned";
  // All ranks live on this machine.
  set_default_variable("NCCL_SOCKET_IFNAME", "lo");
  set_default_variable("NCCL_IB_DISABLE", "1");
  set_default_variable("NCCL_RAS_ENABLE", "0");
  if (!settings.placement.gpu_for_each_rank)
    set_default_variable("NCCL_MULTI_RANK_GPU_ENABLE", "1");
  if (settings.max_blocks) {
    const std::string blocks = std::to_string(*settings.max_blocks);
    set_default_variable("NCCL_MAX_CTAS", blocks);
    set_default_variable("NCCL_SYM_CTAS", blocks);
    if (tuned) set_default_variable("NCCL_MIN_CTAS", blocks);
  }
  if (tuned) {
    set_default_variable("NCCL_GRAPH_MIXING_SUPPORT", "0");
    set_default_variable("NCCL_CGA_CLUSTER_SIZE", "0");
    set_default_variable("NCCL_PROTO", "LL,LL128,Simple");
  }
}

}  // namespace

NcclApi load_nccl(const Settings& settings) {
  set_nccl_variables(settings);
  const NcclApi api(settings.nccl_path);
  const std::string found = settings.nccl_path + " is NCCL " + api.version_text();
  if (!settings.placement.gpu_for_each_rank && api.version < 23000) {
    throw std::invalid_argument(found +
                                ", but ranks that share a GPU need 2.30 or later: upgrade "
                                "nvidia-nccl-cu13 with pip, or give --nccl PATH");
  }
  if (api.register_window == nullptr && std::ranges::count(settings.buffers, Buffers::window) > 0) {
    throw std::invalid_argument(found + ", which has no windows: give --buffers ordinary");
  }
  return api;
}

Endpoints make_nccl_endpoints(const NcclApi& api, std::span<const Device> devices) {
  std::vector<int> ordinals(devices.size());
  std::ranges::transform(devices, ordinals.begin(), &Device::index);
  std::vector<ncclComm*> comms(devices.size());
  api.expect(api.init_all(comms.data(), static_cast<int>(comms.size()), ordinals.data()));
  Endpoints endpoints;
  for (ncclComm* comm : comms) endpoints.push_back(std::make_unique<NcclEndpoint>(api, comm));
  return endpoints;
}

std::unique_ptr<Endpoint> make_nccl_endpoint(const NcclApi& api, Communicator& meeting,
                                             const std::string& host) {
  set_default_variable("NCCL_HOSTID", host);
  ncclUniqueId id = {};
  if (meeting.rank() == 0) api.expect(api.unique_id(&id));
  meeting.broadcast({&id, sizeof id, DataType::uint8}, 0);
  ncclComm* comm = nullptr;
  api.expect(api.init_rank(&comm, meeting.size(), id, meeting.rank()));
  return std::make_unique<NcclEndpoint>(api, comm);
}

}  // namespace kingpost::bench
