// All-reduce, residual and RMSNorm in one call: its checks, and its forms on one host and on
// several.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.hpp"
#include "communicator/arguments.hpp"
#include "communicator/state.hpp"
#include "engine/multihost/calls.hpp"
#include "fused/norm_planner.hpp"

namespace kingpost {
namespace detail {
namespace {

constexpr Operation operation = Operation::all_reduce_rms_norm;

/// `buffers` are x, out, residual, weight and scale.
void check_norm_overlap(const char* name, std::span<const NamedBuffer> buffers) {
  for (const NamedBuffer& written : buffers) {
    for (const NamedBuffer& other : buffers) {
      const bool in_place = &written == &buffers[1] && &other == buffers.data() &&
                            written.data == other.data && written.bytes == other.bytes;
      if (written.output != nullptr && &other != &written && !in_place &&
          overlap(written.data, written.bytes, other.data, other.bytes)) {
        refuse(name, ": ", written.name, " overlaps ", other.name,
               "; only an out of x's type may be the same buffer as x");
      }
    }
  }
}

void check_norm(ConstArray x, ConstArray residual, ConstArray weight, ConstArray out,
                const NormOptions& options) {
  const char* const name = name_of(operation);
  check_array(operation, "x", x);
  check_array(operation, "out", out);
  check_array(operation, "residual", residual);
  check_array(operation, "weight", weight);
  if (x.type > DataType::float32)
    refuse<InvalidType>(name, ": x has the type ", name_of(x.type),
                        "; it must be bfloat16, float16 or float32");
  check_same_type(name, "residual", residual, x.type);
  check_same_type(name, "weight", weight, x.type);
  const bool quantizes = out.type == DataType::float8_e4m3 || out.type == DataType::float8_e5m2;
  if (!quantizes && out.type != x.type) {
    refuse<InvalidType>(name, ": out has the type ", name_of(out.type), "; it must be x's, ",
                        name_of(x.type), ", or an fp8 one");
  }
  if (weight.count == 0 || weight.bytes() > norm_row_limit_bytes) {
    refuse(name, ": weight has ", weight.count, " elements; a row has 1 to ",
           norm_row_limit_bytes / size_of(x.type), " of ", name_of(x.type));
  }
  if (x.count % weight.count != 0 || x.count / weight.count >> 30 != 0) {
    refuse(name, ": x has ", x.count, " elements; it must be under 2^30 whole rows of weight's ",
           weight.count);
  }
  for (const auto& [label, array] :
       {std::pair("x", x), {"residual", residual}, {"weight", weight}, {"out", out}}) {
    check_aligned(name, label, array);
  }
  for (const auto& [label, array] : {std::pair("residual", residual), {"out", out}}) {
    if (array.count != x.count)
      refuse(name, ": ", label, " has ", array.count, " elements, but x has ", x.count,
             "; they must be equal");
  }
  if (!std::isfinite(options.epsilon) || options.epsilon < 0)
    refuse(name, ": epsilon is ", options.epsilon, "; it must be finite and not negative");
  if (!options.scale) return;
  if (!quantizes)
    refuse(name, ": scale is for an fp8 out, and out has the type ", name_of(out.type));
  if (options.scale->type != DataType::float32)
    refuse<InvalidType>(name, ": scale must be float32, not ", name_of(options.scale->type));
  if (options.scale->count != 1)
    refuse(name, ": scale has ", options.scale->count, " elements; it needs one");
  check_array(operation, "scale", *options.scale);
  check_aligned(name, "scale", *options.scale);
}

class RmsNorm final : public FusedOperation {
 public:
  RmsNorm(ConstArray x, Array residual, ConstArray weight, Array out, const NormOptions& options)
      : x_(x), residual_(residual), weight_(weight), out_(out), options_(options) {}

  [[nodiscard]] std::array<NamedBuffer, 5> buffers() const {
    return {NamedBuffer::read("x", x_), NamedBuffer::written("out", out_),
            NamedBuffer::written("residual", residual_), NamedBuffer::read("weight", weight_),
            NamedBuffer::read("scale", scale())};
  }

  [[nodiscard]] CallFingerprint fingerprint() const override {
    return CallFingerprint::of(operation, x_.type, shape());
  }

  void run(LocalExecutor& local, const CallHead& head) const override {
    NormWork work;
    const Workspace& workspace = local.workspace();
    describe_call({collectives::all_reduce.renamed(operation), x_, out_}, workspace.rank,
                  workspace.size, head.max_blocks, work);
    Call& call = work.call;
    call.second_output = static_cast<std::byte*>(residual_.data);
    call.second_output_bytes = residual_.bytes();
    call.set_shape(shape());
    work.launch.atom = local.planner().atom();
    work.norm = {.residual = call.second_output,
                 .weight = static_cast<const std::byte*>(weight_.data),
                 .scale = static_cast<const float*>(scale().data),
                 .rows = static_cast<std::uint32_t>(x_.count / weight_.count),
                 .row_bytes = static_cast<std::uint32_t>(weight_.bytes()),
                 .columns = static_cast<float>(weight_.count),
                 .epsilon = options_.epsilon,
                 .output_type = out_.type};
    plan_norm(local, work);
    local.device().is_cuda() ? run_on_gpu(local, work, head) : run_on_cpu(local, work, head);
  }

  /// A plain all-reduce into the scratch, and then the fused call among this host's ranks.
  void run(multihost::Sequence& sequence) const override {
    const multihost::Scratch& scratch = sequence.steps.scratch;
    const std::size_t most = scratch.bytes / weight_.bytes() * weight_.count;
    std::size_t first = 0;
    do {
      const Array sum(scratch.gathered, std::min(most, x_.count - first), x_.type);
      sequence.run({collectives::all_reduce, Parts::slice(x_, first, sum.count), sum});
      // That call adds its ranks again, so all but one give -0, which changes no sum.
      if (sequence.network.hosts().index_of(sequence.network.rank()) != 0) {
        const multihost::Move zeros = {
            .from = {},
            .to = {scratch.gathered},
            .bytes = sum.bytes(),
            .kind = multihost::Move::Kind::fill,
            .pattern = x_.type == DataType::float32 ? 0x8000'0000 : 0x8000'8000};
        sequence.steps.move({&zeros, 1});
      }
      const RmsNorm rows(sum, Parts::slice(residual_, first, sum.count), weight_,
                         Parts::slice(out_, first, sum.count), options_);
      const std::array own = rows.buffers();
      rows.run(sequence.local(), {operation, sum.type, sum.bytes(), own, sequence.head.stream,
                                  sequence.head.max_blocks});
      first += sum.count;
    } while (first < x_.count);
  }

 private:
  [[nodiscard]] ConstArray scale() const { return options_.scale.value_or(ConstArray()); }
  [[nodiscard]] PackedShape shape() const {
    const std::array lengths = {weight_.count, x_.bytes()};
    return PackedShape::of(lengths.data(), lengths.size());
  }

  ConstArray x_;
  Array residual_;
  ConstArray weight_;
  Array out_;
  const NormOptions& options_;
};

}  // namespace
}  // namespace detail

void Communicator::all_reduce_rms_norm(ConstArray x, Array residual, ConstArray weight, Array out,
                                       const NormOptions& norm, const CallOptions& options) {
  using namespace detail;
  const CommunicatorState::Use executor(self());
  check_norm(x, residual, weight, out, norm);
  const RmsNorm fused(x, residual, weight, out, norm);
  const std::array buffers = fused.buffers();
  check_norm_overlap(name_of(operation), buffers);
  executor->run(fused, {operation, x.type, x.bytes(), buffers, options.stream,
                        check_max_blocks(operation, options, max_blocks()), options.order});
}

}  // namespace kingpost
