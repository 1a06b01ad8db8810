// kingpost-table: prints a tuning table, says which one ranks would use here, or counts what its
// plans cost.
#include <vector>

#include "backend/counting/count.hpp"
#include "bench/flags.hpp"
#include "bench/json.hpp"
#include "bench/placement.hpp"
#include "communicator/inspect.hpp"
#include "communicator/state.hpp"
#include "tuning/built_in.hpp"
#include "tuning/choice.hpp"

namespace kingpost::detail {
namespace {

using bench::Json;

Json cell(std::size_t bytes) { return bytes == SIZE_MAX ? Json("all") : Json(bytes); }
Json cell(int teams) { return teams; }
Json cell(Direction direction) { return direction == Direction::push ? "push" : "pull"; }
Json cell(AtomKind atom) { return name_of(atom); }

Json contents(const Table& table) {
  Json rows;
  for (const Tuning& row : table.rows) {
    Json cells;
    for_each_column(row, [&](const char* column, auto value) { cells[column] = cell(value); });
    rows.push_back({{"collective", name_of(row.operation)},
                    {"least_ranks", row.least_ranks},
                    {"most_ranks", row.most_ranks},
                    {"cells", cells}});
  }
  Json head = {{"topology", table.topology.value},
               {"hardware", table.hardware.value},
               {"origin", table.origin.value},
               {"max_blocks", table.max_blocks},
               {"workspace", table.workspace_bytes}};
  if (table.pack_from_bytes) head["pack_from"] = cell(*table.pack_from_bytes);
  return {{"head", head}, {"rows", rows}};
}

void show(const std::vector<Device>& devices) {
  const std::vector<Communicator> communicators = local(devices, {.timeout = Seconds(60)});
  const CommunicatorState::Use executor(communicators[0]);
  const LocalExecutor& local = executor->local();
  const Table& table = local.table();
  std::vector<std::string> atoms;
  for (const AtomKind atom : local.backend().atoms()) atoms.emplace_back(name_of(atom));
  bench::print_line({{"name", table.name},
                     {"built_in", find_built_in_table(table.name) != nullptr},
                     {"origin", table.origin.value},
                     {"topology", topology_name(local.machine())},
                     {"hardware", hardware_name(local.machine())},
                     {"max_blocks", local.workspace().max_blocks},
                     {"teams", local.machine().teams},
                     {"atoms", atoms},
                     {"table", contents(table)}});
}

void count_row(const Table& table, const counting::Question& question) {
  const counting::LinkCounts counts = counting::count_call(table, question);
  bench::print_line({{"ranks", question.ranks},
                     {"collective", name_of(question.collective.operation)},
                     {"buffers", question.on_windows ? "window" : "ordinary"},
                     {"bytes", question.bytes},
                     {"variant", question.variant.empty() ? "default" : question.variant},
                     {"modes", mode_names(counts.modes)},
                     {"link_bytes", counts.link_bytes},
                     {"hops", counts.hops},
                     {"fences", counts.fences},
                     {"packet_limit_bytes", counts.packet_limit_bytes}});
}

/// Every combination of these is counted.
struct Calls {
  std::vector<int> ranks;
  std::vector<Collective> collectives;
  std::vector<std::string> buffers;
  std::vector<std::size_t> sizes;
  std::vector<std::string> variants = {"default"};
};

void count(const Table& table, const Calls& calls) {
  for (const int ranks : calls.ranks) {
    for (const Collective& collective : calls.collectives) {
      for (const std::string& buffers : calls.buffers) {
        for (const std::size_t bytes : calls.sizes) {
          for (const std::string& variant : calls.variants) {
            count_row(table, {collective, ranks, bytes, buffers == "window",
                              variant == "default" ? "" : variant});
          }
        }
      }
    }
  }
}

void add_calls(CLI::App& app, Calls& calls) {
  using namespace bench;
  const auto name = [](const Collective& each) { return name_of(each.operation); };
  const auto read_size = [](const std::string& text) {
    const std::size_t bytes = read_bytes(text);
    if (bytes % 4 != 0 || bytes > std::size_t{4} << 30) reject(text, "a multiple of 4 up to 4G");
    return bytes;
  };
  add_option(app, "--ranks LIST", calls.ranks, list_of(between(1, max_ranks)), "8", "");
  add_option(app, "--collectives LIST", calls.collectives, list_of(one_of(data_collectives, name)),
             "all_reduce,all_gather,reduce_scatter,all_to_all",
             "also broadcast, reduce, gather, scatter");
  add_option(app, "--sizes LIST", calls.sizes, list_of(read_size), "1K,1M,16M",
             "of the whole buffer or of one part, as in a table");
  add_option(app, "--buffers LIST", calls.buffers, list_of(one_of({"ordinary", "window"})),
             "ordinary,window", "");
  add_variants(app, calls.variants, "force a plan, as in kingpost-bench; repeat it for a row each");
}

bool run(bench::Arguments arguments) {
  using namespace bench;
  CLI::App app("Inspects tuning tables, and prints lines of JSON.");
  app.footer("Exit status: 0 done, 2 bad flags or a refused table, 3 a failure.");
  app.require_subcommand(1);
  CLI::App& reading = *app.add_subcommand("read", "print a table's head and rows");
  CLI::App& showing = *app.add_subcommand(
      "show", "set ranks up, and print the table that they use and what a table for them must say");
  CLI::App& counting =
      *app.add_subcommand("count", "run calls with the counting atom, which needs no GPU");
  std::string table;
  std::string device;
  int ranks = 0;
  Calls calls;
  for (CLI::App* const command : {&reading, &counting}) {
    add_option(*command, "--table T", table, std::identity(), "nvlink-h200",
               "a built-in table's name, or a file");
  }
  add_option(showing, "--device D", device, std::identity(), "cpu", Placement::help);
  add_option(showing, "--ranks N", ranks, between(1, max_ranks), "2", "");
  add_calls(counting, calls);
  parse(app, arguments);
  if (reading.parsed()) print_line(contents(load_table(table)));
  if (showing.parsed()) show(Placement(device).devices(ranks));
  if (counting.parsed()) count(load_table(table), calls);
  return true;
}

}  // namespace
}  // namespace kingpost::detail

int main(int argc, char** argv) {
  return kingpost::bench::run_program(argc, argv, kingpost::detail::run);
}
