#include "net/hub.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <chrono>
#include <list>

#include "bootstrap/group.hpp"
#include "bootstrap/watchdog.hpp"
#include "text.hpp"

namespace kingpost::detail::net {
namespace {

using Clock = std::chrono::steady_clock;

/// A caller has this long to show the token, and no more may be at it together.
constexpr std::chrono::seconds knock_time{10};
constexpr std::size_t stranger_limit = max_job_ranks + 64;
constexpr std::size_t knock_limit = 256;
constexpr int poll_ms = 20;

struct Caller {
  Connection connection;
  Key challenge = key_of(random_token());
  Clock::time_point came = Clock::now();

  void tell(Notice notice) { connection.send(encode(std::move(notice))); }
};

struct Guest {
  std::optional<Caller> caller = std::nullopt;
  std::optional<std::string> part = std::nullopt;
  bool has_left = false;
};

class Reception {
 public:
  Reception(Descriptor listener, const Key& secret)
      : listener_(std::move(listener)), secret_(secret) {}

  /// Returns whether it has more to do.
  bool serve() {
    std::vector<pollfd> events = {{listener_.get(), POLLIN, 0}};
    for (const Caller& caller : strangers_)
      events.push_back({caller.connection.descriptor(), POLLIN, 0});
    for (const Guest& guest : guests_) {
      if (guest.caller) events.push_back({guest.caller->connection.descriptor(), POLLIN, 0});
    }
    poll(events.data(), events.size(), poll_ms);
    accept_callers();
    std::erase_if(strangers_, [this](Caller& caller) { return hear_knock(caller); });
    for (Guest& guest : guests_) hear_part(guest);
    answer();
    return guests_.empty() || !std::ranges::all_of(guests_, &Guest::has_left);
  }

 private:
  void accept_callers() {
    while (Descriptor socket{accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
      if (strangers_.size() == stranger_limit) strangers_.pop_front();
      Caller& caller = strangers_.emplace_back(Caller{Connection(std::move(socket))});
      caller.tell({.kind = Notice::Kind::challenge, .key = caller.challenge});
    }
  }

  [[nodiscard]] std::string objection(const Caller& caller, const Knock& knock) const {
    if (knock.version != network_version) return "it runs another version of Kingpost";
    if (knock.proof != proof_of(secret_, "rank", caller.challenge, knock)) {
      return "this rank's KINGPOST_TOKEN is not the job's";
    }
    if (knock.rank >= knock.size) return "this rank is not below the size";
    if (guests_.empty()) return "";
    if (knock.size != std::ssize(guests_)) {
      return text("this rank has the size ", knock.size, ", and others have ", guests_.size());
    }
    const Guest& guest = guests_[knock.rank];
    return guest.caller || guest.has_left ? text("another process is rank ", knock.rank) : "";
  }

  /// Returns whether the caller has been dealt with.
  bool hear_knock(Caller& caller) {
    const std::optional<std::string> frame = caller.connection.receive(knock_limit);
    if (!frame) return caller.connection.has_ended() || Clock::now() - caller.came > knock_time;
    const std::optional<Knock> knock = decode<Knock>(*frame, max_job_ranks);
    if (!knock) return true;
    if (std::string cause = objection(caller, *knock); !cause.empty()) {
      caller.tell({.kind = Notice::Kind::refusal, .cause = std::move(cause)});
      return true;
    }
    caller.tell(
        {.kind = Notice::Kind::welcome, .key = proof_of(secret_, "hub", caller.challenge, *knock)});
    guests_.resize(knock->size);
    guests_[knock->rank].caller = std::move(caller);
    return true;
  }

  void hear_part(Guest& guest) {
    if (!guest.caller) return;
    if (std::optional<std::string> part = guest.caller->connection.receive(part_limit)) {
      guest.part = std::move(part);
      has_news_ = true;
    }
    if (guest.caller->connection.has_ended()) {
      guest = {.has_left = true};
      has_news_ = true;
    }
  }

  void tell_waiting(const Notice& notice) {
    for (Guest& guest : guests_) {
      if (guest.part) guest.caller->tell(notice);
    }
  }

  void answer() {
    std::vector<int> absent;
    std::vector<int> lost;
    for (int rank = 0; rank < std::ssize(guests_); ++rank) {
      if (!guests_[rank].part) (guests_[rank].has_left ? lost : absent).push_back(rank);
    }
    if (!has_news_) return;
    if (!lost.empty()) {
      // Those that leave on this news are not to blame.
      if (first_lost_.empty()) first_lost_ = lost;
      tell_waiting({.kind = Notice::Kind::lost, .ranks = first_lost_});
    } else if (absent.empty()) {
      // Before any rank can go on to another init at the same port.
      listener_ = Descriptor();
      for (const Guest& guest : guests_)
        tell_waiting({.kind = Notice::Kind::part, .part = *guest.part});
      for (Guest& guest : guests_) guest.part.reset();
    } else if (Clock::now() - last_told_ > std::chrono::milliseconds(100)) {
      last_told_ = Clock::now();
      tell_waiting({.kind = Notice::Kind::absent, .ranks = absent});
    } else {
      return;
    }
    has_news_ = false;
  }

  Descriptor listener_;
  Key secret_;
  std::list<Caller> strangers_;
  std::vector<Guest> guests_;
  std::vector<int> first_lost_;
  Clock::time_point last_told_;
  bool has_news_ = false;
};

}  // namespace

Key proof_of(const Key& secret, const char* speaker, const Key& challenge, Knock knock) {
  knock.proof = challenge;
  return derive(secret, speaker + encode(knock));
}

Hub::Hub(Place place, const Key& secret) : place_(std::move(place)) {
  const auto reception = std::make_shared<Reception>(listen_at(place_), secret);
  thread_ = start_quiet_thread([this, reception] {
    pthread_setname_np(pthread_self(), "kingpost-hub");
    while (!stopping_ && reception->serve()) {
    }
    has_ended_ = true;
  });
}

Hub::~Hub() {
  stopping_ = true;
  thread_.join();
}

}  // namespace kingpost::detail::net
