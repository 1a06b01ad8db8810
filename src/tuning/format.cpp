#include "tuning/format.hpp"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <utility>
#include <vector>

#include <span>
#include "base/text.hpp"
#include "kingpost/protocol/workspace.hpp"

namespace kingpost::detail {
namespace {

constexpr std::string_view magic = "kingpost-table";
constexpr unsigned format_version = 1;
constexpr std::size_t mib = 1 << 20;
constexpr std::size_t all = ~std::size_t{0};
constexpr std::array operations = {Operation::all_reduce, Operation::all_gather,
                                   Operation::reduce_scatter, Operation::all_to_all};

using Words = std::vector<std::string_view>;

Words split(std::string_view line) {
  constexpr std::string_view blanks = " \t\r";
  Words words;
  for (std::size_t at = 0; (at = line.find_first_not_of(blanks, at)) != std::string_view::npos;) {
    words.push_back(line.substr(at, line.find_first_of(blanks, at) - at));
    at += words.back().size();
  }
  return words;
}

std::string join(std::span<const std::string_view> words, std::string_view separator) {
  std::string joined;
  for (const std::string_view word : words) joined.append(joined.empty() ? "" : separator) += word;
  return joined;
}

std::size_t choose(std::string_view name, std::string_view word, const Words& choices) {
  const auto found = std::ranges::find(choices, word);
  if (found == choices.end())
    refuse(name, ": ", quote(word), " is not one of ", join(choices, ", "));
  return found - choices.begin();
}

int count(std::string_view name, std::string_view word, int limit) {
  const auto value = parse_number<int>(word);
  if (!value || *value < 1 || *value > limit) {
    refuse(name, ": ", quote(word), " is not a number from 1 to ", limit);
  }
  return *value;
}

std::size_t size(std::string_view name, std::string_view word) {
  if (word == "all") return all;
  const std::size_t unit = word.empty() ? all : std::string_view("KMGkmg").find(word.back());
  const std::size_t shift = unit == all ? 0 : 10 * (unit % 3 + 1);
  const auto value = parse_number<std::size_t>(word.substr(0, word.size() - (shift == 0 ? 0 : 1)));
  if (!value || *value > all >> shift) {
    refuse(name, ": ", quote(word), " is not a size such as 0, 512, 64K, 4M or all");
  }
  return *value << shift;
}

/// Reads one cell into a field of any column's type.
struct CellReader {
  bool for_gpus;
  std::string_view column;
  std::string_view word;

  void read(std::size_t& bytes) const { bytes = size(column, word); }
  void read(int& teams) const { teams = count(column, word, team_limit); }
  void read(Direction& direction) const {
    direction = choose(column, word, {"push", "pull"}) == 0 ? Direction::push : Direction::pull;
  }
  void read(AtomKind& atom) const {
    const int first = static_cast<int>(for_gpus ? AtomKind::registers : AtomKind::baseline);
    const int last = static_cast<int>(for_gpus ? AtomKind::bulk : AtomKind::avx512);
    Words names;
    for (int kind = first; kind <= last; ++kind)
      names.push_back(name_of(static_cast<AtomKind>(kind)));
    atom = static_cast<AtomKind>(first + choose(column, word, names));
  }

  void read_into(Tuning& row) const {
    for_each_column(row, [&](std::string_view name, auto& field) {
      if (name == column) read(field);
    });
    if (column == "step" && row.staged.step_bytes < grain_bytes) {
      refuse("step: ", quote(word), " is less than ", grain_bytes, " bytes");
    }
  }
};

Words plan_columns() {
  Words names;
  const Tuning row = {};
  for_each_column(row,
                  [&](std::string_view name, const auto& /*field*/) { names.push_back(name); });
  return names;
}

/// Takes a table's lines in order. Its exceptions name the cause alone.
class Parser {
 public:
  explicit Parser(Table& table) : table_(table) {}

  void take(const Words& words, int line) {
    if (!has_version_) {
      take_version(words);
    } else if (!columns_.empty()) {
      take_row(words, line);
    } else if (words[0] == "collective") {
      take_columns(words);
    } else {
      take_entry(words, line);
    }
  }

  /// Every collective and number of ranks needs a row, so no line can go missing unnoticed.
  void finish() const {
    if (!has_version_) refuse("it is empty, and a table begins with \"", magic, " 1\"");
    if (columns_.empty()) refuse("the table ends before the line that names its columns");
    for (std::size_t operation = 0; operation < operations.size(); ++operation) {
      for (int ranks = 1; ranks <= max_ranks; ++ranks) {
        if (row_lines_[operation][ranks] != 0) continue;
        refuse("the table ends without a row for ", name_of(operations[operation]), " on ", ranks,
               ranks == 1 ? " rank" : " ranks", "; rows must cover 1 to ", max_ranks);
      }
    }
  }

 private:
  void take_version(const Words& words) {
    const auto version = parse_number<unsigned>(words.back());
    if (words.size() != 2 || words[0] != magic || version.value_or(0) == 0) {
      refuse("a table begins with \"", magic, " 1\", not with ", quote(join(words, " ")));
    }
    if (version > format_version) {
      refuse("it has format version ", words[1], ", and this Kingpost reads version ",
             format_version, "; upgrade Kingpost, or run `kingpost tune` again");
    }
    has_version_ = true;
  }

  void take_entry(const Words& words, int line) {
    const std::string_view key = words[0];
    int& first_line = key_lines_[choose("the head", key, keys_)];
    if (first_line != 0) refuse(key, " is already given on line ", first_line);
    first_line = line;
    if (words.size() == 1) refuse(key, " has no value");
    const std::string value = join(std::span(words).subspan(1), " ");
    if (key == "topology") {
      choose(key, value, {"cpu", "shared_gpu", "nvlink", "pcie", "host_memory"});
      table_.topology = {value, line};
    } else if (key == "hardware") {
      table_.hardware = {value, line};
    } else if (key == "origin") {
      choose(key, value, {"measured", "modelled", "estimated"});
      table_.origin = {value, line};
    } else if (key == "max_blocks") {
      table_.max_blocks = count(key, value, block_limit);
    } else if (key == "pack_from") {
      if (value != "never") table_.pack_from_bytes = size(key, value);
    } else {
      table_.workspace_bytes = size(key, value);
      if (table_.workspace_bytes < mib || table_.workspace_bytes > 1024 * mib) {
        refuse(key, ": ", quote(value), " is not from 1M to 1G");
      }
    }
  }

  void take_columns(const Words& words) {
    // The last may be left out.
    for (std::size_t key = 0; key + 1 < keys_.size(); ++key) {
      if (key_lines_[key] == 0) refuse("the head above this line lacks ", keys_[key]);
    }
    Words known = plan_columns();
    known.insert(known.begin(), {"collective", "ranks"});
    for (const std::string_view word : words) choose("column", word, known);
    for (const std::string_view column : known) {
      const auto times = std::ranges::count(words, column);
      if (times != 1) refuse("the column ", column, times == 0 ? " is missing" : " is repeated");
    }
    columns_ = words;
  }

  void take_row(const Words& words, int line) {
    if (words.size() != columns_.size()) {
      refuse("the row has ", words.size(), words.size() == 1 ? " value" : " values",
             ", and the table ", columns_.size(), " columns");
    }
    Words names;
    for (const Operation operation : operations) names.push_back(name_of(operation));
    const std::size_t operation = choose("collective", words[0], names);
    Tuning& row = table_.rows.emplace_back();
    row.operation = operations[operation];
    for (std::size_t cell = 1; cell < words.size(); ++cell) {
      if (columns_[cell] == "ranks") {
        take_ranks(words[cell], row);
      } else {
        CellReader{table_.is_for_gpus(), columns_[cell], words[cell]}.read_into(row);
      }
    }
    for (int ranks = row.least_ranks; ranks <= row.most_ranks; ++ranks) {
      if (const int other = std::exchange(row_lines_[operation][ranks], line); other != 0) {
        refuse("ranks: line ", other, " already serves ", words[0], " on ", ranks);
      }
    }
  }

  static void take_ranks(std::string_view word, Tuning& row) {
    const std::size_t dash = word.find('-');
    row.least_ranks = parse_number<int>(word.substr(0, dash)).value_or(0);
    row.most_ranks = dash == std::string_view::npos
                         ? row.least_ranks
                         : parse_number<int>(word.substr(dash + 1)).value_or(0);
    if (row.least_ranks < 1 || row.most_ranks < row.least_ranks || row.most_ranks > max_ranks) {
      refuse("ranks: ", quote(word), " is not a number or a rising range within 1-", max_ranks);
    }
  }

  Table& table_;
  const Words keys_ = {"topology", "hardware", "origin", "max_blocks", "workspace", "pack_from"};
  bool has_version_ = false;
  std::array<int, 6> key_lines_ = {};
  Words columns_;
  std::array<std::array<int, max_ranks + 1>, operations.size()> row_lines_ = {};
};

}  // namespace

std::string quote(std::string_view words) {
  constexpr std::size_t limit = 96;
  constexpr std::string_view digits = "0123456789abcdef";
  std::string quoted = "\"";
  for (const char character : words.substr(0, limit)) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte >= ' ' && byte <= '~') {
      quoted += character;
    } else {
      quoted += {'\\', 'x', digits[byte / 16], digits[byte % 16]};
    }
  }
  return quoted + (words.size() > limit ? "...\"" : "\"");
}

Table parse_table(std::string name, std::string source) {
  Table table;
  table.name = std::move(name);
  table.source = std::move(source);
  Parser parser(table);
  std::string_view rest = table.source;
  constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
  if (rest.starts_with(byte_order_mark)) rest.remove_prefix(byte_order_mark.size());
  int number = 0;
  try {
    while (!rest.empty()) {
      ++number;
      const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
      rest.remove_prefix(line.size());
      rest.remove_prefix(rest.starts_with("\r\n") ? 2 : std::min<std::size_t>(rest.size(), 1));
      if (line.find('\0') != std::string_view::npos) {
        refuse("it has a zero byte, so it is damaged or not UTF-8 text");
      }
      const Words words = split(line.substr(0, line.find('#')));
      if (!words.empty()) parser.take(words, number);
    }
    parser.finish();
  } catch (const std::invalid_argument& error) {
    refuse(table.name, ", line ", std::max(number, 1), ": ", error.what());
  }
  return table;
}

Table read_table(const std::string& path) {
  std::error_code error;
  // It fails for all but a regular file, so a pipe cannot make set-up wait.
  const std::uintmax_t bytes = std::filesystem::file_size(path, error);
  if (error == std::errc::not_supported) refuse(path, ": it is not a regular file");
  if (error) refuse(path, ": ", error.message());
  if (bytes > mib) refuse(path, ": it has ", bytes, " bytes, which is too many for a table");
  std::string source(bytes, '\0');
  if (!std::ifstream(path, std::ios::binary).read(source.data(), static_cast<int>(bytes))) {
    refuse(path, ": it cannot be read; check its permissions");
  }
  return parse_table(path, std::move(source));
}

void set_column(Table& table, std::string_view column, std::string_view value) {
  choose("column", column, plan_columns());
  for (Tuning& row : table.rows) CellReader{table.is_for_gpus(), column, value}.read_into(row);
}

}  // namespace kingpost::detail
