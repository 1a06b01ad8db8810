#include "kingpost_endpoint.hpp"

#include <stdexcept>
#include <utility>

#include "kingpost/detail/inspect.hpp"

namespace kingpost::bench {
namespace {

class KingpostEndpoint final : public Endpoint {
 public:
  KingpostEndpoint(Communicator communicator, const Settings& settings)
      : communicator_(std::move(communicator)),
        variants_(settings.variants),
        order_(settings.order) {
    if (variants_.empty()) variants_.emplace_back("default");
    for (const std::string& variant : variants_) {
      try {
        select(variant);
      } catch (const std::invalid_argument& error) {
        throw std::invalid_argument("--variant " + variant + ": " + error.what());
      }
    }
  }

  [[nodiscard]] std::string library() const override { return "kingpost"; }

  [[nodiscard]] std::optional<std::size_t> workspace_bytes() const override {
    return communicator_.workspace_bytes();
  }

  void* window(std::size_t bytes) override {
    return windows_.emplace_back(communicator_.window(bytes)).data();
  }

  [[nodiscard]] std::vector<std::string> variants(const Collective& /*collective*/) const override {
    return variants_;
  }

  void select(const std::string& variant) override {
    detail::force_plan(communicator_, variant == "default" ? "" : variant);
  }

  void issue(const Call& call) override {
    const Workload& work = call.work;
    const ConstArray x(call.input, work.input_count, work.shape.type);
    const Array out(call.output, work.output_count, work.shape.type);
    const CallOptions options{.stream = call.stream, .order = order_};
    if (work.shape.collective.variable_counts) {
      const Counts counts = call.device_counts != nullptr
                                ? Counts::on_device({call.device_counts, work.counts.size()})
                                : Counts(work.counts);
      issue_variable(work, x, out, counts, options);
    } else {
      issue_equal(work, x, out, options);
    }
  }

  void check() override { communicator_.synchronize(); }

  [[nodiscard]] std::string modes(const Collective& collective) const override {
    if (communicator_.hosts().back() != 0) return "";
    return collective.operation == Operation::exchange ? "" : detail::last_modes(communicator_);
  }

 private:
  void issue_equal(const Workload& work, ConstArray x, Array out, const CallOptions& options) {
    const Op op = work.shape.op;
    switch (work.shape.collective.operation) {
      case Operation::all_reduce:
        return communicator_.all_reduce(x, out, op, options);
      case Operation::all_gather:
        return communicator_.all_gather(x, out, options);
      case Operation::reduce_scatter:
        return communicator_.reduce_scatter(x, out, op, options);
      case Operation::all_to_all:
        return communicator_.all_to_all(x, out, options);
      case Operation::broadcast:
        return communicator_.broadcast(out, root, options);
      case Operation::reduce:
        return communicator_.reduce(x, out, root, op, options);
      case Operation::gather:
        return communicator_.gather(x, out, root, options);
      case Operation::scatter:
        return communicator_.scatter(x, out, root, options);
      default:
        const Send send{x, work.sends.front().peer};
        const Recv recv{out, work.recvs.front().peer};
        return communicator_.exchange({&send, 1}, {&recv, 1}, options);
    }
  }

  void issue_variable(const Workload& work, ConstArray x, Array out, const Counts& counts,
                      const CallOptions& options) {
    switch (work.shape.collective.operation) {
      case Operation::all_gather:
        return communicator_.all_gather(x, out, counts, options);
      case Operation::reduce_scatter:
        return communicator_.reduce_scatter(x, out, work.shape.op, counts, options);
      default:
        const AllToAllCounts both{.send_counts = counts, .recv_counts = counts};
        return communicator_.all_to_all(x, out, both, options);
    }
  }

  Communicator communicator_;
  std::vector<Window> windows_;
  std::vector<std::string> variants_;
  Order order_;
};

}  // namespace

Options kingpost_options(const Settings& settings) {
  return {.timeout = settings.timeout, .max_blocks = settings.max_blocks, .name = "bench"};
}

std::unique_ptr<Endpoint> make_kingpost_endpoint(Communicator communicator,
                                                 const Settings& settings) {
  return std::make_unique<KingpostEndpoint>(std::move(communicator), settings);
}

}  // namespace kingpost::bench
