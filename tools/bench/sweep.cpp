#include "sweep.hpp"

#include <algorithm>
#include <chrono>
#include <exception>
#include <numeric>
#include <utility>

#include "base/text.hpp"
#include "executor.hpp"
#include "json.hpp"

namespace kingpost::bench {
namespace {

constexpr std::size_t mib = std::size_t{1} << 20U;

std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return std::max<std::size_t>((bytes + unit - 1) / unit, 1) * unit;
}

/// To six significant digits, which are more than a clock tells.
double rounded(double time) { return std::stod(detail::text(time)); }

int calls_in_batch(const Settings& settings, std::size_t bytes) {
  if (settings.calls) return *settings.calls;
  if (settings.late_us > 0) return static_cast<int>(std::clamp(1e5 / settings.late_us, 1.0, 10.0));
  if (!settings.on_gpu()) {
    return static_cast<int>(std::clamp<std::size_t>(8 * mib / (bytes + 1), 2, 200));
  }
  // A network takes a hundred times as long.
  if (settings.tcp || settings.hosts) {
    return static_cast<int>(std::clamp<std::size_t>(16 * mib / (bytes + 1), 2, 50));
  }
  // A cold batch has two kernels for each call.
  if (bytes <= mib) return settings.cold ? 100 : 200;
  return bytes <= 8 * mib ? 30 : 5;
}

/// One collective at one size. Its calls take turns over `slots` pairs of buffers.
struct Cell {
  Workload work;
  int calls;
  std::size_t slots;
  std::size_t stride_bytes;
};

std::vector<Cell> plan_cells(const Settings& settings, const Team& team) {
  const std::size_t eviction_bytes =
      settings.cold ? gpu_facts(settings.placement.device).eviction_bytes : 0;
  std::vector<Cell> cells;
  for (const Collective& collective : settings.collectives) {
    for (const std::size_t bytes : settings.sizes) {
      const Shape shape{collective,  team.size, settings.type,
                        settings.op, bytes,     settings.skew_percent / 100};
      const int calls = calls_in_batch(settings, bytes);
      // A slot is used once after the cache was emptied, or again after enough others to empty it.
      const std::size_t slots =
          std::min(eviction_bytes / (bytes + 1) + 1, 2 * static_cast<std::size_t>(calls));
      const std::size_t padded = bytes + settings.offset_count * size_of(settings.type);
      cells.push_back({Workload(shape, team.rank), calls, slots, round_up(padded, 512)});
    }
  }
  return cells;
}

/// The memory of one kind of buffers, which all cells share.
struct Pool {
  Buffers kind;
  std::byte* inputs;
  std::byte* outputs;
};

struct Measurement {
  /// The slowest rank's time for a call in each repeat, ascending.
  std::vector<double> microseconds;
  std::uint64_t wrong = 0;
  std::string modes;
};

class Sweep {
 public:
  Sweep(const Settings& settings, const Team& team, Seconds setup,
        std::unique_ptr<Endpoint> endpoint, Watchdog& watchdog)
      : settings_(settings),
        team_(team),
        setup_(setup),
        watchdog_(watchdog),
        endpoint_(std::move(endpoint)) {}

  bool run() {
    try {
      set_up();
      if (endpoint_->connects_lazily()) for_each_row(&Sweep::connect);
      for_each_row(&Sweep::run_row);
      begin_slow_step("closing");
    } catch (const std::exception& error) {
      fail("rank " + std::to_string(team_.rank) + ", " + step_ + ": " + error.what());
    }
    return all_right_;
  }

 private:
  void begin_slow_step(const std::string& step) {
    step_ = step;
    if (team_.rank == 0) watchdog_.begin_slow_step(step_);
    team_.barrier();
  }

  void set_up() {
    begin_slow_step("allocating buffers");
    const Device device = settings_.placement.devices(team_.size)[team_.rank];
    executor_ = device.is_cuda() ? make_gpu_executor(device, settings_.cold, settings_.eager)
                                 : make_cpu_executor();
    cells_ = plan_cells(settings_, team_);
    std::size_t side_bytes = 0;
    for (const Cell& cell : cells_) {
      side_bytes = std::max(side_bytes, round_up(cell.slots * cell.stride_bytes, 2 * mib));
    }
    if (settings_.counts == "device") {
      counts_ = executor_->allocate(max_ranks * sizeof(std::int64_t));
    }
    for (const Buffers kind : settings_.buffers) {
      team_.barrier();
      void* memory = kind == Buffers::window
                         ? endpoint_->window(2 * side_bytes)
                         : memory_.emplace_back(executor_->allocate(2 * side_bytes)).get();
      auto* inputs = static_cast<std::byte*>(memory);
      pools_.push_back({kind, inputs, inputs + side_bytes});
    }
  }

  void for_each_row(void (Sweep::*action)(const Pool&, const Cell&, const std::string&)) {
    for (const Pool& pool : pools_) {
      for (const Cell& cell : cells_) {
        const Shape& shape = cell.work.shape;
        for (const std::string& variant : endpoint_->variants(shape.collective)) {
          begin_slow_step(std::string(shape.collective.name) + " of " +
                          std::to_string(shape.bytes()) + " bytes on " +
                          std::to_string(team_.size) + " ranks (" + name_of(pool.kind) + ", " +
                          variant + ")");
          endpoint_->select(variant);
          (this->*action)(pool, cell, variant);
        }
      }
    }
  }

  [[nodiscard]] Call call_on(const Pool& pool, const Cell& cell, int number) const {
    const std::size_t offset = static_cast<std::size_t>(number) % cell.slots * cell.stride_bytes +
                               settings_.offset_count * size_of(settings_.type);
    return {cell.work, pool.inputs + offset, pool.outputs + offset,
            static_cast<const std::int64_t*>(counts_.get()), executor_->stream()};
  }

  /// Plain calls all come before the first graph. After one has been destroyed, the next call may
  /// free its memory, which would wait for the kernel of a rank that is already in that call.
  void connect(const Pool& pool, const Cell& cell, const std::string& /*variant*/) {
    endpoint_->issue(call_on(pool, cell, 0));
    executor_->wait();
    endpoint_->check();
  }

  void run_row(const Pool& pool, const Cell& cell, const std::string& variant) {
    const Measurement measurement = measure(pool, cell);
    all_right_ = all_right_ && measurement.wrong == 0;
    if (team_.rank == 0) print_row(pool, cell, variant, measurement);
  }

  Measurement measure(const Pool& pool, const Cell& cell) {
    const std::vector<std::int64_t>& counts = cell.work.counts;
    if (counts_ && !counts.empty()) {
      executor_->upload(counts_.get(), counts.data(), counts.size() * sizeof(std::int64_t));
    }
    const std::function<void(int)> issue = [&](int number) {
      if (settings_.late_us > 0 && team_.rank == team_.size - 1) {
        executor_->delay(Seconds(settings_.late_us / 1e6));
      }
      endpoint_->issue(call_on(pool, cell, number));
    };
    team_.barrier();
    executor_->record_batches(cell.calls, issue);
    team_.barrier();

    Measurement result;
    for (int repeat = 0; repeat < settings_.repeats; ++repeat) {
      result.microseconds.push_back(time_repeat(pool, cell));
    }
    std::ranges::sort(result.microseconds);
    const std::vector<double> wrong = team_.share(static_cast<double>(executor_->take_wrong()));
    result.wrong = static_cast<std::uint64_t>(std::reduce(wrong.begin(), wrong.end()));
    result.modes = endpoint_->modes(cell.work.shape.collective);
    executor_->drop_batches();
    return result;
  }

  /// Every repeat has inputs of its own, so data left in a library's buffers cannot pass as right.
  double time_repeat(const Pool& pool, const Cell& cell) {
    const Workload& work = cell.work;
    const Shape& shape = work.shape;
    const Pattern pattern = shape.collective.reduces()
                                ? Pattern(shape.type, ++seed_, shape.op, shape.ranks)
                                : Pattern(shape.type, ++seed_);
    const Call first = call_on(pool, cell, 0);
    const bool in_place = shape.collective.operation == Operation::broadcast;
    executor_->poison(pool.outputs, cell.slots * cell.stride_bytes);
    executor_->fill({in_place ? first.output : first.input, work.input_count, cell.slots,
                     cell.stride_bytes, team_.rank, 0},
                    pattern);
    executor_->get_ready();

    // Between these two meetings the device runs nothing but the batches.
    if (team_.rank == 0) watchdog_.begin_step(step_);
    team_.barrier();
    const std::chrono::duration<double, std::micro> elapsed = executor_->time_batch();
    const double slowest = std::ranges::max(team_.share(elapsed.count()));

    endpoint_->check();
    for (const Part& part : work.recvs) {
      executor_->check({first.target(part), part.count, cell.slots, cell.stride_bytes, part.peer,
                        part.source_offset},
                       pattern);
    }
    return slowest / cell.calls - settings_.late_us;
  }

  void print_row(const Pool& pool, const Cell& cell, const std::string& variant,
                 const Measurement& measurement) const {
    const Shape& shape = cell.work.shape;
    const std::vector<double>& times = measurement.microseconds;
    const double median = std::midpoint(times[(times.size() - 1) / 2], times[times.size() / 2]);
    print_line({{"library", endpoint_->library()},
                {"ranks", team_.size},
                {"collective", shape.collective.name},
                {"buffers", name_of(pool.kind)},
                {"bytes", shape.bytes()},
                {"variant", variant},
                {"modes", measurement.modes},
                {"time_us", rounded(median)},
                {"wrong", measurement.wrong},
                {"min_us", rounded(times.front())},
                {"max_us", rounded(times.back())},
                {"calls", cell.calls},
                {"count", shape.count()},
                {"type", name_of(shape.type)},
                {"op", shape.collective.reduces() ? name_of(shape.op) : "none"},
                {"root", shape.collective.rooted() ? root : -1},
                {"cold", settings_.cold},
                {"setup_ms", rounded(1e3 * setup_.count())},
                {"workspace_bytes", or_null(endpoint_->workspace_bytes())}});
  }

  const Settings& settings_;
  const Team& team_;
  Seconds setup_;
  Watchdog& watchdog_;
  // The endpoint goes first, while the stream and the buffers that it has used are still there.
  std::unique_ptr<Executor> executor_;
  std::vector<std::shared_ptr<void>> memory_;
  std::shared_ptr<void> counts_;
  std::unique_ptr<Endpoint> endpoint_;

  std::vector<Cell> cells_;
  std::vector<Pool> pools_;
  std::string step_;
  std::uint32_t seed_ = 0;
  bool all_right_ = true;
};

}  // namespace

bool run_sweep(const Settings& settings, const Team& team, Seconds setup,
               std::unique_ptr<Endpoint> endpoint, Watchdog& watchdog) {
  return Sweep(settings, team, setup, std::move(endpoint), watchdog).run();
}

}  // namespace kingpost::bench
