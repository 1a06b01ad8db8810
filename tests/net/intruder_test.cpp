// What a job does with callers that lack its token, and with messages that break its rules.
#include <sys/socket.h>

#include <future>

#include "communicator/state.hpp"
#include "job/multihost/group.hpp"
#include "job/rendezvous/server.hpp"
#include "net/fabric.hpp"
#include "net/striped_worker.hpp"
#include "remote/target.hpp"
#include "support/clock.hpp"
#include "support/errors.hpp"
#include "support/trial.hpp"

namespace kingpost::test {
namespace {

namespace net = detail::net;

constexpr Seconds patience(5);

bool comes_to_hold(const std::function<bool()>& condition) {
  for (const Stopwatch stopwatch; stopwatch.seconds() < patience.count(); sleep_seconds(0.002)) {
    if (condition()) return true;
  }
  return false;
}

TEST(RendezvousServer, TurnsAwayStrangersAndStillServesTheJob) {
  const net::Key secret = net::key_of("the job's token");
  const detail::RendezvousServer server({"127.0.0.1", 0}, secret);
  const auto meet = [&](const net::Key& key, int rank) {
    return detail::meet_at_server(server.place(), key, rank, 2, {.timeout = patience})
        ->gather(text("part ", rank), [](int /*rank*/, const std::string& /*part*/) {});
  };
  expect_throw<Error>([&] { meet(net::key_of("a guess"), 1); }, {"KINGPOST_TOKEN"});
  // The length of a frame that never comes, and a frame that means nothing.
  for (const std::string& bytes :
       {std::string("\xff\xff\xff\x7f"), std::string("\3\0\0\0abc", 7)}) {
    net::Connection stranger(net::connect_to(server.place()));
    ASSERT_EQ(send(stranger.descriptor(), bytes.data(), bytes.size(), 0), std::ssize(bytes));
    const Stopwatch stopwatch;
    EXPECT_TRUE(comes_to_hold([&] { return !stranger.receive(1024) && stranger.has_ended(); }));
    EXPECT_LT(stopwatch.seconds(), 1);
  }
  const net::Connection silent(net::connect_to(server.place()));
  auto other = std::async(std::launch::async, meet, secret, 1);
  const std::vector<std::string> parts = {"part 0", "part 1"};
  EXPECT_EQ(meet(secret, 0), parts);
  EXPECT_EQ(other.get(), parts);
}

class Deaf final : public net::Worker::Listener {
  bool arrive(const net::Incoming& /*incoming*/) override { return false; }
  void broke(int /*peer*/, bool /*has_closed*/) override {}
  net::Incidents& incidents() override { return incidents_; }

  net::Incidents incidents_;
};

detail::WireRequest put_of(std::uint64_t id, std::uint64_t offset, std::uint64_t length) {
  return {id, {detail::RemoteVerb::put, 1, offset, length}};
}

/// Runs `attack` on rank 0 of two hosts, of which rank 1 has exposed 64 bytes. Rank 1 must refuse
/// so many messages, keep its memory, and work on.
void expect_refusals(const Backend& backend, std::uint64_t refusals,
                     const std::function<void(detail::MultiHostGroup&)>& attack) {
  run(backend, 2, [&](Rank& rank) {
    const Window window = rank.comm().window(64);
    const RemoteWindow remote = rank.comm().expose(window);
    if (rank.index() == 0) {
      attack(dynamic_cast<detail::MultiHostGroup&>(
          detail::CommunicatorState::Use(rank.comm())->members()));
    } else {
      EXPECT_TRUE(comes_to_hold([&] { return rank.comm().stats().refused_messages >= refusals; }));
    }
    rank.meet();
    check(rank, {.count = 1000});
    EXPECT_EQ(rank.comm().stats().refused_messages, rank.index() * refusals);
    // The page goes on beyond the window.
    EXPECT_EQ(std::ranges::count(std::span(static_cast<const char*>(window.data()), 4096), 0),
              4096);
  });
}

KINGPOST_TEST(Intruder, WithoutTheKeyTouchesNothing, on::cpu_host_processes) {
  auto settings = detail::HostSettings::from_environment();
  settings.host = "elsewhere";
  // Over TCP a stranger does not get as far as a message.
  const int refusals = settings.transport == detail::Transport::ucx ? 32 : 0;
  expect_refusals(backend, refusals, [&](const detail::MultiHostGroup& network) {
    const detail::RankAddresses& victim = network.job.contacts[1];
    Deaf deaf;
    const auto worker = net::open_fabric(settings)->make_worker(net::Role::control);
    const auto stripes = detail::decode<net::StripeAddresses>(victim.data_address, 1);
    const bool over_tcp = victim.transport == detail::Transport::tcp;
    worker->introduce(
        {victim.control_address, over_tcp ? stripes.value().all[0] : victim.data_address}, deaf);
    std::string payload(8, 'x');
    // One of these is the number that the victim expects next from rank 0.
    for (std::uint64_t sequence = 0; sequence < 16; ++sequence) {
      for (const int target : {0, 1}) {
        const auto transfer = std::make_shared<net::Transfer>();
        transfer->peer = target;
        transfer->envelope = {.kind = target == 0 ? net::Kind::request : net::Kind::piece,
                              .sequence = sequence,
                              .words = put_of(1, 0, 8).words()};
        transfer->data = payload.data();
        transfer->bytes = payload.size();
        worker->send(transfer, net::Protocol::eager);
      }
    }
    for (const Stopwatch stopwatch; stopwatch.seconds() < 1; sleep_seconds(0.002))
      worker->progress();
  });
}

KINGPOST_TEST(Intruder, TheTargetChecksEveryRangeItself, on::cpu_host_processes) {
  using detail::RemoteVerb;
  const std::vector<std::pair<detail::WireRequest, std::size_t>> requests = {
      {put_of(1, 57, 8), 8},
      {put_of(1, ~std::uint64_t{3}, 8), 8},
      {put_of(2, 0, 8), 8},
      {put_of(1, 0, 8), 100},
      {{1, {RemoteVerb::signal, 1, 64, 1}}, 0},
      {{1, {RemoteVerb::signal, 1, 4, 1}}, 0},
      {{1, {RemoteVerb::get, 1, 0, 65}}, 0},
      {{1, {static_cast<RemoteVerb>(99), 1, 0, 1}}, 0}};
  expect_refusals(backend, requests.size() + 2, [&](detail::MultiHostGroup& network) {
    const auto lock = network.control.lock();
    for (const auto& [request, bytes] : requests) {
      network.control.send_copy(1, net::Kind::request, request.words(), std::string(bytes, 'x'));
    }
    network.control.send_copy(1, net::Kind::verdict, {}, "nonsense");
    network.control.send_copy(1, net::Kind::reply, {12345}, "");
  });
}

}  // namespace
}  // namespace kingpost::test
