#include "comm/control/membership.h"

#include <unistd.h>

#include "comm/control/coordinator.h"
#include "comm/control/diagnosis.h"
#include "comm/control/rendezvous.h"
#include "comm/helper_thread.h"

namespace bevatron {
namespace {

constexpr double kReleaseSeconds = 1.5;  // For the coordinator to let this rank go.
constexpr std::chrono::seconds kUnwindTime{1};
// Without a coordinator to hold the ranks, this lets each print before a launcher kills the rest.
constexpr std::chrono::milliseconds kOrphanPause{300};

/// With its long strings abbreviated, as those of the other ranks are on their way.
Hello as_received(Hello hello) {
  const std::string bytes = encode_message(std::move(hello));
  std::string_view rest = bytes;
  return std::get<Hello>(*parse_message(rest));
}

}  // namespace

void print_error(std::string_view text) {
  // Not through stdio, whose lock a stalled main thread may hold.
  const std::string line = fmt::format("error: {}\n", text);
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
}

Membership::Membership(const Placement& placement, const Secret& secret, Hello hello,
                       const Log& log)
    : rank_(placement.rank), timeout_seconds_(placement.timeout_seconds) {
  require(hello.settings.size() <= kMaxSettings, "too many settings to compare");
  if (rank_ == 0) {
    Lobby lobby = listen_for_ranks(placement, secret);
    Lobby::Arrival own{.hello = as_received(std::move(hello))};
    std::tie(link_, own.link) = Link::connected_pair();
    coordinator_ = start_helper_thread(
        [placement, log, lobby = std::move(lobby), own = std::move(own)]() mutable {
          coordinate(placement, std::move(lobby), std::move(own), log);
        });
  } else {
    const double patience = hello.early.status == 0 ? timeout_seconds_ : kLatecomerSeconds;
    link_ = reach_coordinator(placement, secret, patience, log);
    link_.send(std::move(hello));
  }
  if (const Endpoint own = link_.socket().own_endpoint(); !own.is_local()) {
    own_address_ = own.address();
  }
  thread_ = start_helper_thread([this] { tend(); });
}

Welcome Membership::await_welcome() { return await(welcome_); }

std::vector<std::string> Membership::exchange(std::vector<std::string> parcels) {
  const size_t count = parcels.size();
  {
    const std::lock_guard lock(mutex_);
    link_.send(Parcels{std::move(parcels)});
  }
  Parcels delivery = await(parcels_);
  if (delivery.by_rank.size() != count) fail("rank 0 sent a message that makes no sense here");
  return std::move(delivery.by_rank);
}

template <class Reply>
Reply Membership::await(std::optional<Reply>& reply) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return reply || status_; });
  if (status_) fail("the job has ended");
  return *std::exchange(reply, std::nullopt);
}

void Membership::watch(Hooks hooks) {
  const std::lock_guard lock(mutex_);
  hooks_ = std::move(hooks);
}

void Membership::await_other_cause(double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                    [&] { return status_.has_value(); });
}

void Membership::report(RankOutcome failure) {
  const std::lock_guard lock(mutex_);
  link_.send(std::move(failure));
}

int Membership::finish(RankOutcome outcome) {
  std::unique_lock lock(mutex_);
  link_.send(std::move(outcome));
  finishing_ = true;
  changed_.notify_all();
  changed_.wait(lock, [&] { return status_.has_value(); });
  return *status_;
}

void Membership::tend() {
  std::unique_lock lock(mutex_);
  const Verdict verdict = await_verdict(lock);
  print(verdict);
  take_leave(lock);
  status_ = verdict.status;
  changed_.notify_all();
  if (verdict.status == 0) return;

  if (hooks_.interrupt) hooks_.interrupt("the job has failed");
  if (changed_.wait_for(lock, kUnwindTime, [&] { return finishing_; })) return;
  if (coordinator_.joinable()) coordinator_.detach();  // Or sanitizers report it as leaked.
  ::_exit(verdict.status);
}

Verdict Membership::await_verdict(std::unique_lock<std::mutex>& lock) {
  const double beat_seconds = heartbeat_seconds(timeout_seconds_);
  AwakeClock awake;
  double silent_seconds = 0;
  for (double until_beat = beat_seconds;;) {
    while (std::optional<Message> message = link_.receive()) {
      silent_seconds = 0;
      if (auto* verdict = std::get_if<Verdict>(&*message)) return *verdict;
      if (auto* welcome = std::get_if<Welcome>(&*message)) welcome_ = std::move(*welcome);
      if (auto* parcels = std::get_if<Parcels>(&*message)) parcels_ = std::move(*parcels);
      changed_.notify_all();
    }
    if (!link_.is_open()) return {1, "rank 0 died", true};
    if (silent_seconds > timeout_seconds_) {
      link_ = {};
      return {1, describe_silence(0, silent_seconds), true};
    }
    if (until_beat <= 0) {
      link_.send(Heartbeat{hooks_.activity ? hooks_.activity() : Activity{"joining the job"}});
      until_beat = beat_seconds;
    }
    wait_for_coordinator(lock, until_beat);
    const double seconds = awake.lap(2 * beat_seconds);
    silent_seconds += seconds;
    until_beat -= seconds;
  }
}

void Membership::wait_for_coordinator(std::unique_lock<std::mutex>& lock, double seconds) {
  pollfd interest = link_.interest();
  lock.unlock();
  wait_for_events({&interest, 1}, seconds);
  lock.lock();
}

void Membership::print(const Verdict& verdict) const {
  if (verdict.text.empty()) return;
  if (!verdict.names_operation) return print_error(verdict.text);
  std::string when = " while joining the job";
  if (hooks_.activity) {
    const Activity activity = hooks_.activity();
    when =
        (activity.awaited == kNoRank ? "; its last operation was " : " in ") + activity.operation;
  }
  print_error(fmt::format("{}. Rank {} stops{}", verdict.text, rank_, when));
}

void Membership::take_leave(std::unique_lock<std::mutex>& lock) {
  if (!link_.is_open()) return std::this_thread::sleep_for(kOrphanPause);
  link_.send(Farewell{});
  AwakeClock awake;
  for (double left = kReleaseSeconds; link_.is_open() && left > 0;) {
    wait_for_coordinator(lock, left);
    while (link_.receive()) continue;
    left -= awake.lap(kReleaseSeconds);
  }
}

}  // namespace bevatron
