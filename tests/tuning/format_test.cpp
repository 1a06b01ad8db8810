// Reading tables: what is accepted, and that all damage is refused with its line and its cause.
#include "tuning/format.hpp"

#include <gtest/gtest.h>

#include <random>

#include "tuning/sample.hpp"

namespace kingpost::test {
namespace {

using namespace detail;

std::string refusal_of(const std::string& source) {
  return refusal([&] { parse_table("t", source); });
}

TEST(TableFormat, ReadsEveryValue) {
  const Table table = parse_table("t", sample_table);
  EXPECT_EQ(table.topology.value, "cpu");
  EXPECT_EQ(table.origin.value, "measured");
  EXPECT_EQ(table.max_blocks, 3);
  EXPECT_EQ(default_workspace_bytes(table, 17), 4 << 20);
  const Machine machine = {.table = &table};
  EXPECT_EQ(find_tuning(machine, collectives::all_reduce, 4).one_hop_bytes, ~std::size_t{0});
  const Tuning& row = find_tuning(machine, collectives::broadcast, 5);
  EXPECT_EQ(row.one_hop_bytes, 8192);
  EXPECT_EQ(row.packet_bytes, 512);
  EXPECT_EQ(row.window_packet_bytes, 256);
  EXPECT_EQ(row.staged.direction, Direction::push);
  EXPECT_EQ(row.staged.long_bytes, 1 << 20);
  EXPECT_EQ(row.staged.teams, 2);
  EXPECT_EQ(row.staged.step_bytes, 64 << 10);
  EXPECT_EQ(row.staged.atom, AtomKind::avx2);
  EXPECT_EQ(row.direct.long_bytes, std::size_t{5} << 30);
  EXPECT_EQ(row.direct.direction, Direction::pull);
  EXPECT_EQ(row.direct.atom, AtomKind::baseline);
  EXPECT_EQ(find_tuning(machine, collectives::gather, 72).packet_bytes, 1);
  EXPECT_EQ(find_tuning(machine, collectives::reduce_scatter, 1).packet_bytes, 2);
  EXPECT_EQ(find_tuning(machine, collectives::scatter, 9).packet_bytes, 3);
}

TEST(TableFormat, PacksOnlyIfItsHeadSaysSo) {
  const auto with = [](const std::string& value) {
    return edited("collective", "pack_from " + value + "\ncollective");
  };
  const Table plain = parse_table("t", sample_table);
  EXPECT_EQ(plain.pack_from_bytes, std::nullopt);
  EXPECT_EQ(digest_of(parse_table("t", with("never"))), digest_of(plain));
  EXPECT_EQ(parse_table("t", with("64k")).pack_from_bytes, 65536);
  EXPECT_NE(digest_of(parse_table("t", with("0"))), digest_of(plain));
  EXPECT_NE(refusal_of(with("yes")).find("pack_from: \"yes\" is not a size"), std::string::npos);
}

TEST(TableFormat, SpellingChangesNoPlan) {
  const std::uint64_t digest = digest_of(parse_table("t", sample_table));
  const auto everywhere = [](std::string_view from, std::string_view to) {
    std::string source = sample_table;
    for (std::size_t at = 0; (at = source.find(from, at)) != std::string::npos; at += to.size()) {
      source.replace(at, from.size(), to);
    }
    return source;
  };
  for (const std::string& source :
       {everywhere("\n", "\r\n"), everywhere("\n", "\r"), everywhere(" ", "\t"),
        everywhere("\n", " # caf\xe9\n\n  "), sample_table.substr(0, sample_table.size() - 1),
        everywhere("64K", "65536"), everywhere("64K", "64k"), "\xef\xbb\xbf" + sample_table}) {
    EXPECT_EQ(digest_of(parse_table("t", source)), digest) << source;
  }
  for (const auto& [from, to] :
       {std::pair("512", "513"), {"1-4", "1-3"}, {"max_blocks 3", "max_blocks 4"}}) {
    std::string source = edited(from, to);
    if (source.find("1-3") != std::string::npos) source.replace(source.find("5-72"), 1, "4");
    EXPECT_NE(digest_of(parse_table("t", source)), digest) << to;
  }
}

TEST(TableFormat, NamesTheLineAndTheCause) {
  struct Damage {
    const char* from;
    std::string to;
    const char* message;
  };
  for (const Damage& damage : std::vector<Damage>{
           {"table 1", "table 2",
            "line 1: it has format version 2, and this Kingpost reads version 1"},
           {"table 1", "table one", "line 1: a table begins with \"kingpost-table 1\""},
           {"kingpost", std::string("k\0i\0", 4), "line 1: it has a zero byte"},
           {"cpu", "rdma", "line 2: topology: \"rdma\" is not one of cpu, shared_gpu, nvlink"},
           {"hardware any", "hardware", "line 3: hardware has no value"},
           {"origin measured", "topology cpu", "line 4: topology is already given on line 2"},
           {"origin", "source", "line 4: the head: \"source\" is not one of"},
           {"origin measured", "", "line 7: the head above this line lacks origin"},
           {"max_blocks 3", "max_blocks 129",
            "line 5: max_blocks: \"129\" is not a number from 1 to 128"},
           {"workspace 2M", "workspace all", "line 6: workspace: \"all\" is not from 1M to 1G"},
           {" teams", "", "line 7: the column teams is missing"},
           {" teams", " teams teams", "line 7: the column teams is repeated"},
           {" teams", " crews", "line 7: column: \"crews\" is not one of"},
           {"1-4", "1-5", "line 9: ranks: line 8 already serves all_reduce on 5"},
           {"1-4", "1-3", "line 12: the table ends without a row for all_reduce on 4 ranks"},
           {"5-72", "5-73",
            "line 9: ranks: \"5-73\" is not a number or a rising range within 1-72"},
           {"5-72", "72-5", "line 9: ranks: \"72-5\""},
           {"8K", "-8K", "line 9: one_hop: \"-8K\" is not a size"},
           {"8K", "1.5K", "line 9: one_hop: \"1.5K\" is not a size"},
           {"8K", "99999999999G", "line 9: one_hop: \"99999999999G\" is not a size"},
           {"8K", "\x1b[2J", R"(line 9: one_hop: "\x1b[2J")"},
           {"8K", "8 K", "line 9: the row has 14 values, and the table 13 columns"},
           {"push", "shove", "line 9: staged: \"shove\" is not one of push, pull"},
           {"2 64K", "0 64K", "line 9: teams: \"0\" is not a number from 1 to 4"},
           {"64K", "64", "line 9: step: \"64\" is less than 128 bytes"},
           {"64K avx2", "64K bulk",
            "line 9: staged_atom: \"bulk\" is not one of baseline, avx2, avx512"},
           {"all_gather", "gather", "line 10: collective: \"gather\" is not one of all_reduce"}}) {
    const std::string message = refusal_of(edited(damage.from, damage.to));
    EXPECT_TRUE(message.starts_with(std::string("t, ") + damage.message)) << message;
  }
}

TEST(TableFormat, NoticesEveryCutAndEveryLostLine) {
  for (std::size_t length = 0; length + 1 < sample_table.size(); ++length) {
    EXPECT_TRUE(refusal_of(sample_table.substr(0, length)).starts_with("t, line ")) << length;
  }
  for (std::size_t at = 0; at < sample_table.size(); at = sample_table.find('\n', at) + 1) {
    const std::size_t length = sample_table.find('\n', at) + 1 - at;
    EXPECT_TRUE(refusal_of(std::string(sample_table).erase(at, length)).starts_with("t, line "));
  }
}

TEST(TableFormat, RandomDamageIsRefusedOrLeavesAWholeTable) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  int accepted = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string source = sample_table;
    source[random() % source.size()] =
        static_cast<char>(random() % 2 == 0 ? random() : '0' + random() % 10);
    const std::string message = refusal([&] {
      // The digest looks up every row.
      EXPECT_NE(digest_of(parse_table("t", source)), 0);
      ++accepted;
    });
    EXPECT_TRUE(message.empty() || message.starts_with("t, line ")) << message;
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, 600);
}

TEST(TableFormat, RefusesWhatIsNoFile) {
  EXPECT_EQ(refusal([] { read_table("/no/such.table"); }),
            "/no/such.table: No such file or directory");
  EXPECT_EQ(refusal([] { read_table("/"); }), "/: Is a directory");
  EXPECT_EQ(refusal([] { read_table("/dev/zero"); }), "/dev/zero: it is not a regular file");
}

}  // namespace
}  // namespace kingpost::test
