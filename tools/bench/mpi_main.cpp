// kingpost-bench-mpi: times MPI on the CPU. Start it with mpirun and the flag --processes.
#include <mpi.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <limits>
#include <stdexcept>

#include "describe.hpp"
#include "program.hpp"
#include "sweep.hpp"

namespace kingpost::bench {
namespace {

/// MPI_DATATYPE_NULL for the types that MPI cannot reduce.
MPI_Datatype arithmetic_type(DataType type) {
  switch (type) {
    case DataType::float32:
      return MPI_FLOAT;
    case DataType::float64:
      return MPI_DOUBLE;
    case DataType::int8:
      return MPI_INT8_T;
    case DataType::uint8:
      return MPI_UINT8_T;
    case DataType::int32:
      return MPI_INT32_T;
    case DataType::uint32:
      return MPI_UINT32_T;
    case DataType::int64:
      return MPI_INT64_T;
    case DataType::uint64:
      return MPI_UINT64_T;
    default:
      return MPI_DATATYPE_NULL;
  }
}

MPI_Datatype mpi_type(DataType type) {
  if (arithmetic_type(type) != MPI_DATATYPE_NULL) return arithmetic_type(type);
  return size_of(type) == 1 ? MPI_UINT8_T : MPI_UINT16_T;
}

MPI_Op mpi_op(Op op) {
  if (op == Op::prod) return MPI_PROD;
  if (op == Op::min) return MPI_MIN;
  return op == Op::max ? MPI_MAX : MPI_SUM;
}

/// MPI's default error handler ends the job, so no status needs checking.
class MpiEndpoint final : public Endpoint {
 public:
  [[nodiscard]] std::string library() const override { return "mpi"; }

  void* window(std::size_t /*bytes*/) override {
    throw std::invalid_argument("MPI's collectives have no windows: give --buffers ordinary");
  }

  void issue(const Call& call) override {
    if (call.work.shape.collective.variable_counts) {
      issue_variable(call);
    } else {
      issue_equal(call);
    }
  }

 private:
  static int issue_equal(const Call& call) {
    const Shape& shape = call.work.shape;
    const int count = static_cast<int>(shape.count());
    MPI_Datatype type = mpi_type(shape.type);
    MPI_Op op = mpi_op(shape.op);
    MPI_Comm world = MPI_COMM_WORLD;
    switch (shape.collective.operation) {
      case Operation::all_reduce:
        return MPI_Allreduce(call.input, call.output, count, type, op, world);
      case Operation::all_gather:
        return MPI_Allgather(call.input, count, type, call.output, count, type, world);
      case Operation::reduce_scatter:
        return MPI_Reduce_scatter_block(call.input, call.output, count, type, op, world);
      case Operation::all_to_all:
        return MPI_Alltoall(call.input, count, type, call.output, count, type, world);
      case Operation::broadcast:
        return MPI_Bcast(call.output, count, type, root, world);
      case Operation::reduce:
        return MPI_Reduce(call.input, call.output, count, type, op, root, world);
      case Operation::gather:
        return MPI_Gather(call.input, count, type, call.output, count, type, root, world);
      case Operation::scatter:
        return MPI_Scatter(call.input, count, type, call.output, count, type, root, world);
      default:
        return MPI_Sendrecv(call.input, count, type, call.work.sends.front().peer, 0, call.output,
                            count, type, call.work.recvs.front().peer, 0, world, MPI_STATUS_IGNORE);
    }
  }

  int issue_variable(const Call& call) {
    const Workload& work = call.work;
    int offset = 0;
    for (std::size_t rank = 0; rank < work.counts.size(); ++rank) {
      counts_.at(rank) = static_cast<int>(work.counts[rank]);
      offsets_.at(rank) = offset;
      offset += counts_.at(rank);
    }
    MPI_Datatype type = mpi_type(work.shape.type);
    switch (work.shape.collective.operation) {
      case Operation::all_gather:
        return MPI_Allgatherv(call.input, counts_.at(work.rank), type, call.output, counts_.data(),
                              offsets_.data(), type, MPI_COMM_WORLD);
      case Operation::reduce_scatter:
        return MPI_Reduce_scatter(call.input, call.output, counts_.data(), type,
                                  mpi_op(work.shape.op), MPI_COMM_WORLD);
      default:
        return MPI_Alltoallv(call.input, counts_.data(), offsets_.data(), type, call.output,
                             counts_.data(), offsets_.data(), type, MPI_COMM_WORLD);
    }
  }

  std::array<int, max_ranks> counts_{};
  std::array<int, max_ranks> offsets_{};
};

void refuse_unsupported(const Settings& settings) {
  require(settings.processes, "MPI needs the flag --processes");
  require(!settings.hosts, "MPI takes --tcp, but not --hosts");
  if (std::ranges::any_of(settings.collectives, &Collective::reduces)) {
    require(arithmetic_type(settings.type) != MPI_DATATYPE_NULL,
            std::string("MPI cannot reduce ") + name_of(settings.type));
    require(settings.op != Op::avg, "MPI has no operator avg");
  }
  require(
      std::ranges::max(settings.sizes) / size_of(settings.type) <= std::numeric_limits<int>::max(),
      "MPI takes fewer than 2^31 elements in a call");
}

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string whole(text.data());
  return whole.substr(0, whole.find_first_of(",\n"));
}

void keep_to_tcp() {
  require(mpi_version().starts_with("Open MPI"),
          "--tcp can set up only Open MPI, not " + mpi_version());
  set_default_variable("OMPI_MCA_pml", "ob1");
  set_default_variable("OMPI_MCA_btl", "tcp,self");
  set_default_variable("OMPI_MCA_btl_tcp_if_include", "lo");
}

bool run(Arguments arguments) {
  const Settings settings = parse_settings(arguments);
  refuse_unsupported(settings);
  if (settings.describe) {
    describe(settings, mpi_version());
    return true;
  }
  if (settings.tcp) keep_to_tcp();
  const auto start = std::chrono::steady_clock::now();
  MPI_Init(nullptr, nullptr);
  const Seconds setup = std::chrono::steady_clock::now() - start;
  Team team = {};
  MPI_Comm_rank(MPI_COMM_WORLD, &team.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &team.size);
  team.share = [size = team.size](double value) {
    std::vector<double> values(static_cast<std::size_t>(size));
    MPI_Allgather(&value, 1, MPI_DOUBLE, values.data(), 1, MPI_DOUBLE, MPI_COMM_WORLD);
    return values;
  };
  Watchdog watchdog(settings.timeout);
  const bool all_right =
      run_sweep(settings, team, setup, std::make_unique<MpiEndpoint>(), watchdog);
  MPI_Finalize();
  return all_right;
}

}  // namespace
}  // namespace kingpost::bench

int main(int argc, char** argv) {
  return kingpost::bench::run_program(argc, argv, kingpost::bench::run);
}
