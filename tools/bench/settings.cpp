#include "settings.hpp"

#include <algorithm>

#include "bare_endpoint.hpp"
#include "flags.hpp"

namespace kingpost::bench {
namespace {

/// The flags that are no settings as they stand.
struct Given {
  std::optional<std::string> device;
  std::optional<std::size_t> min_bytes;
  std::optional<std::size_t> max_bytes;
  std::optional<int> factor;
};

std::vector<Collective> read_collectives(const std::string& text) {
  if (text == "all") return {collectives.begin(), collectives.end()};
  return list_of(one_of(collectives, &Collective::name))(text);
}

void add_placement(CLI::App& app, Settings& settings, Given& given) {
  app.option_defaults()->group("Where");
  add_option(app, "--device D", given.device, std::identity(), "",
             std::string(Placement::help) + Placement::default_help);
  add_option(app, "--ranks LIST", settings.ranks, list_of(between(1, max_ranks)), "",
             "default: 2,4,8, or the number of GPUs with --device gpus");
  app.add_flag("--processes", settings.processes,
               "be one rank of a job that a launcher such as mpirun started");
  app.add_flag("--tcp", settings.tcp,
               "the same, with each rank as a host that talks over loopback TCP");
  add_option(app, "--hosts N", settings.hosts, between(2, max_ranks), "",
             "the same, with the ranks shared out among N such hosts");
}

void add_calls(CLI::App& app, Settings& settings, Given& given) {
  app.option_defaults()->group("What");
  add_option(app, "--collectives LIST", settings.collectives, read_collectives,
             "all_reduce,all_gather,reduce_scatter,all_to_all",
             "also broadcast, reduce, gather, scatter, exchange, all_gather_v, reduce_scatter_v, "
             "all_to_all_v; or all");
  add_option(app, "--sizes LIST", settings.sizes, list_of(read_bytes), "1K,16K,128K,1M,8M,64M,256M",
             "the larger of input and output; on the CPU the default ends at 8M");
  add_option(app, "--min-bytes N", given.min_bytes, read_bytes, "",
             "the start of a geometric series of sizes; default: 1K");
  add_option(app, "--max-bytes N", given.max_bytes, read_bytes, "", "its end; default: as above");
  add_option(app, "--factor N", given.factor, between(2), "", "its step; default: 2");
  add_option(app, "--type T", settings.type, up_to(DataType::uint64), "",
             "default: bfloat16 on a GPU, float32 on the CPU");
  add_option(app, "--op OP", settings.op, up_to(Op::max), "sum", "sum, avg, prod, min or max");
  const auto read_order = [](const std::string& text) {
    return one_of({"rank", "any"})(text) == "any" ? Order::any : Order::rank;
  };
  add_option(app, "--order ORDER", settings.order, read_order, "rank",
             "of Kingpost's additions: rank or any");
  add_option(app, "--buffers LIST", settings.buffers, list_of(up_to(Buffers::window)),
             "ordinary,window", "");
  add_option(app, "--offset N", settings.offset_count, between<std::size_t>(0), "0",
             "start the buffers N elements past an aligned address");
  add_option(app, "--counts WHERE", settings.counts, one_of({"host", "device"}), "host",
             "where variable counts lie: host or device");
  add_option(app, "--skew PERCENT", settings.skew_percent, between(0.0, 100.0), "12.5",
             "how far variable counts lie from their mean");
  add_variants(app, settings.variants,
               "force a plan, such as mode=packet,hops=2; repeat it for a row each; \"default\" is "
               "the plan from the tuning table");
}

void add_method(CLI::App& app, Settings& settings) {
  app.option_defaults()->group("How");
  add_option(app, "--max-blocks N", settings.max_blocks, between(0), "",
             "blocks for each rank; default: 16 on a GPU; 0 leaves it to the library");
  add_option(app, "--calls N", settings.calls, between(1), "",
             "calls in a timed batch; default: by size");
  add_option(app, "--repeats N", settings.repeats, between(1), "7",
             "timed batches, of which the median counts");
  app.add_flag("--cold", settings.cold,
               "put a plain kernel before each call, and keep the buffers out of L2");
  app.add_flag("--eager", settings.eager, "issue a GPU's calls one by one, and not as a graph");
  add_option(app, "--late US", settings.late_us, between(0.0, 1e6), "0",
             "hold the last rank back before each call, and give the time beyond that delay");
  add_timeout(app, settings.timeout, 0.001);
  add_option(app, "--library L", settings.library, one_of({"kingpost", "nccl", "bare"}), "kingpost",
             "kingpost, nccl, or bare: a short all-reduce without guards");
  add_option(app, "--nccl PATH", settings.nccl_path, std::identity(), "libnccl.so.2",
             "NCCL's shared library");
  add_option(app, "--nccl-settings S", settings.nccl_settings, one_of({"default", "tuned"}),
             "default", "default or tuned");
  app.add_flag("--describe", settings.describe,
               "print the settings and the machine as JSON, and time nothing");
}

/// Fills in the defaults that depend on the device.
void place(const CLI::App& app, const Given& given, Settings& settings) {
  require(!settings.tcp || !settings.hosts, "give either --tcp or --hosts");
  // Only --hosts makes processes of a GPU's ranks unasked.
  const bool prefers_cpu = (settings.processes || settings.tcp) && !settings.hosts;
  settings.processes = settings.processes || settings.tcp || settings.hosts;
  settings.placement = Placement(prefers_cpu ? given.device.value_or("cpu") : given.device);
  if (app.count("--ranks") == 0 && settings.placement.gpu_for_each_rank) {
    settings.ranks = {settings.placement.most_ranks};
  }
  if (settings.hosts && app.count("--ranks") == 0 && !settings.placement.gpu_for_each_rank) {
    settings.ranks = {2 * *settings.hosts};
  }
  require(std::ranges::min(settings.ranks) >= settings.hosts.value_or(1),
          "--hosts: every host needs one of --ranks");
  settings.placement.check_ranks(std::ranges::max(settings.ranks));
  if (settings.on_gpu()) {
    settings.max_blocks = settings.max_blocks.value_or(16);
  } else {
    require(!settings.cold, "--cold needs a GPU");
    require(!settings.eager, "--eager needs a GPU");
    require(settings.library != "nccl", "NCCL needs a GPU");
    if (app.count("--type") == 0) settings.type = DataType::float32;
    if (app.count("--sizes") == 0) {
      std::erase_if(settings.sizes, [](std::size_t bytes) { return bytes > 8U << 20U; });
    }
  }
  if (settings.max_blocks == 0) settings.max_blocks.reset();
}

std::vector<std::size_t> series(const Given& given, const std::vector<std::size_t>& defaults) {
  const std::size_t first = given.min_bytes.value_or(defaults.front());
  const std::size_t last = given.max_bytes.value_or(std::max(first, defaults.back()));
  require(first > 0 && first <= last, "--min-bytes must lie between 1 and --max-bytes");
  std::vector<std::size_t> sizes;
  for (std::size_t size = first; size <= last; size *= given.factor.value_or(2)) {
    sizes.push_back(size);
  }
  return sizes;
}

bool suits_bare_kernel(const Settings& settings) {
  using std::ranges::all_of;
  return settings.on_gpu() && !settings.placement.gpu_for_each_rank && !settings.processes &&
         settings.type == DataType::bfloat16 && settings.op == Op::sum &&
         settings.offset_count == 0 && settings.buffers == std::vector{Buffers::ordinary} &&
         all_of(settings.ranks,
                [](int ranks) { return ranks == 2 || ranks == 4 || ranks == bare_rank_limit; }) &&
         all_of(settings.collectives,
                [](const Collective& each) { return each.operation == Operation::all_reduce; }) &&
         all_of(settings.sizes, [](std::size_t bytes) {
           return bytes > 0 && bytes % 8 == 0 && bytes <= bare_limit_bytes;
         });
}

}  // namespace

const char* name_of(Buffers buffers) { return buffers == Buffers::window ? "window" : "ordinary"; }

Settings parse_settings(Arguments arguments) {
  CLI::App app(
      "Times collectives, checks their results and prints one line of JSON for each row.\n"
      "Lists are separated by commas. Sizes are in bytes, or end in K, M or G (powers of 1024).");
  app.footer("Exit status: 0 all results right, 1 wrong elements, 2 bad flags, 3 a failure.");
  Settings settings;
  Given given;
  add_placement(app, settings, given);
  add_calls(app, settings, given);
  add_method(app, settings);
  parse(app, arguments);
  place(app, given, settings);
  if (given.min_bytes || given.max_bytes || given.factor) {
    require(app.count("--sizes") == 0,
            "give either --sizes or --min-bytes, --max-bytes and --factor");
    settings.sizes = series(given, settings.sizes);
  }
  require(
      settings.library != "bare" || suits_bare_kernel(settings),
      "--library bare needs one GPU, --ranks of 2, 4 or 8, --collectives all_reduce, --buffers "
      "ordinary, a bfloat16 sum without --offset, and --sizes that are multiples of 8 up to 4K");
  return settings;
}

}  // namespace kingpost::bench
