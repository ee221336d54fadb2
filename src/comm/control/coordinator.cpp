#include "comm/control/coordinator.h"

#include <set>

#include "comm/control/diagnosis.h"
#include "comm/control/rendezvous.h"
#include "comm/control/roster.h"
#include "comm/placement/job_secret.h"

namespace bevatron {
namespace {

constexpr double kFarewellSeconds = 1;

/// Why the job ends, and who says so.
struct Ending {
  int status = 0;
  std::string text;
  /// The rank whose own error this is. It prints the text, and other outputs only point to it.
  int author = kNoRank;
  /// Whether a rank died or stalled. Then every rank prints the text and what it was doing.
  bool lost_rank = false;
};

class Coordinator {
 public:
  Coordinator(const Placement& placement, Lobby lobby, Log log)
      : placement_(placement),
        size_(placement.world_size),
        beat_seconds_(heartbeat_seconds(placement.timeout_seconds)),
        log_(std::move(log)),
        lobby_(std::move(lobby)),
        links_(size_),
        hellos_(size_),
        arrived_(size_),
        states_(size_),
        parcels_(size_),
        admission_seconds_(placement.timeout_seconds) {}

  void run(Lobby::Arrival own) {
    try {
      admit(std::move(own));
      admit_ranks();
      if (!ending_) welcome();
      watch();
    } catch (const std::exception& error) {
      end({1, error.what(), 0});
    }
    lobby_.reset();
    announce();
  }

 private:
  void admit_ranks() {
    bool reminded = false;
    for (double waited = 0; !missing_ranks().empty();) {
      const double seconds = wait();
      for (Lobby::Arrival& arrival : lobby_->collect(seconds)) admit(std::move(arrival));
      listen();
      note_outsider();

      waited += seconds;
      admission_seconds_ -= seconds;
      const std::vector<int> missing = missing_ranks();
      if (missing.empty()) break;
      if (admission_seconds_ < 0) {
        return end({1, fmt::format("{} of {} did not join within {:g} s. {}", name_ranks(missing),
                                   size_, placement_.timeout_seconds, advice())});
      }
      if (waited > kRemindSeconds && !std::exchange(reminded, true)) {
        log_.warn("rank 0 is still waiting for {} of {}. {}", name_ranks(missing), size_, advice());
      }
    }
    lobby_.reset();
  }

  std::string advice() const {
    const std::string text = advice_on_missing_ranks(placement_, *lobby_);
    if (!last_refusal_.empty()) return text + ". It has turned away " + last_refusal_;
    return text + ". If they only need more time, raise --distributed-timeout-minutes";
  }

  void note_refusal(std::string text) {
    last_refusal_ = std::move(text);
    log_.warn("rank 0 goes on waiting, and has turned away {}", last_refusal_);
  }

  /// Only once, or outsiders could fill the log.
  void note_outsider() {
    const std::optional<std::string>& address = lobby_->last_outsider();
    if (!address || std::exchange(noted_outsider_, true)) return;
    note_refusal(fmt::format(
        "a caller from {} that lacks the job's secret. If it is a rank whose host has another home "
        "folder, give every rank the same {}",
        address->empty() ? "this host" : *address, kSecretVariable));
  }

  void admit(Lobby::Arrival arrival) {
    const Hello& hello = arrival.hello;
    const int rank = hello.rank;
    const std::optional<Ending> fault = fault_of(hello);
    // Without an id, one of the job's own ranks at fault looks just like a stray.
    const bool may_be_stray = arrived_[0] && !placement_.has_unique_id;
    std::optional<std::string> reason = refusal_of(hello);
    if (!reason && fault && may_be_stray) reason = fault->text;
    if (reason) {
      note_refusal(fmt::format("a process that claims to be rank {}: {}", rank, *reason));
      return arrival.link.send(
          hello.early.status != 0
              ? Verdict{hello.early.status, fmt::format("rank {}: {}", rank, hello.early.error)}
              : Verdict{2, "rank 0 refused this process: " + *reason});
    }
    arrived_[rank] = true;
    links_[rank] = std::move(arrival.link);
    hellos_[rank] = std::move(arrival.hello);
    if (fault) end(*fault);
  }

  /// Why a job that is still sound could not run with this rank. Rank 0 is the yardstick.
  std::optional<Ending> fault_of(const Hello& hello) const {
    if (ending_) return std::nullopt;
    if (hello.early.status != 0) return Ending{hello.early.status, hello.early.error, hello.rank};
    const auto text = arrived_[0] ? find_disagreement(hellos_[0], hello) : std::nullopt;
    return text ? std::optional(Ending{2, *text}) : std::nullopt;
  }

  std::optional<std::string> refusal_of(const Hello& hello) const {
    if (hello.job_id != abbreviate(placement_.job_id, kMaxNameBytes)) {
      return "it belongs to another job";
    }
    if (hello.rank >= size_) {
      return fmt::format("the world size is {} on rank 0 and {} on rank {}", size_,
                         hello.world_size, hello.rank);
    }
    if (arrived_[hello.rank]) {
      return fmt::format("rank {} has already joined; give each process a rank of its own",
                         hello.rank);
    }
    return std::nullopt;
  }

  std::vector<int> missing_ranks() const {
    std::vector<int> missing;
    for (int rank = 0; rank < size_; ++rank) {
      if (!arrived_[rank]) missing.push_back(rank);
    }
    return missing;
  }

  void welcome() {
    // The address at which other hosts found this one is where they can find its ranks too.
    std::string address = "127.0.0.1";
    for (const Link& link : links_) {
      const Endpoint reached = link.socket().own_endpoint();
      if (!reached.is_local()) address = reached.address();
    }
    std::vector<Welcome> welcomes = place_on_hosts(hellos_);
    for (int rank = 0; rank < size_; ++rank) {
      welcomes[rank].coordinator_address = address;
      links_[rank].send(welcomes[rank]);
    }
  }

  void watch() {
    while (!ending_) {
      const double seconds = wait();
      for (RankState& state : states_) state.age(seconds);
      listen();
      if (std::ranges::all_of(states_, &RankState::finished)) end({});
      if (const auto stall = diagnose_stall(states_, placement_.timeout_seconds)) {
        end({.status = 1, .text = *stall, .lost_rank = true});
      }
    }
  }

  /// Waits for something to happen, keeping up the heartbeat, and returns the seconds that passed.
  double wait() {
    interests_.clear();
    for (const Link& link : links_) interests_.push_back(link.interest());
    if (lobby_) lobby_->add_interests(interests_);
    wait_for_events(interests_, until_beat_);
    const double seconds = awake_.lap(2 * beat_seconds_);
    until_beat_ -= seconds;
    if (until_beat_ <= 0) {
      for (Link& link : links_) link.send(Heartbeat{});
      until_beat_ = beat_seconds_;
    }
    return seconds;
  }

  void listen() {
    for (int rank = 0; rank < size_; ++rank) {
      Link& link = links_[rank];
      if (interests_[rank].revents == 0) continue;
      while (std::optional<Message> message = link.receive()) hear(rank, std::move(*message));
      if (link.is_open()) continue;
      const std::string_view host = hellos_[rank].host;
      const std::string fate = link.complaint().empty() ? "died" : "is broken: " + link.complaint();
      end({.status = 1,
           .text = fmt::format("rank {} on {} {}", rank, host.substr(0, host.find(' ')), fate),
           .lost_rank = true});
    }
  }

  void hear(int rank, Message message) {
    RankState& state = states_[rank];
    if (auto* beat = std::get_if<Heartbeat>(&message); beat && beat->activity.awaited < size_) {
      state.hear(std::move(beat->activity));
    } else if (auto* outcome = std::get_if<RankOutcome>(&message)) {
      if (outcome->status != 0) end({outcome->status, outcome->error, rank});
      state.finished = true;
      state.unchanged_seconds = 0;
    } else if (auto* parcels = std::get_if<Parcels>(&message);
               parcels && std::ssize(parcels->by_rank) == size_) {
      parcels_[rank] = std::move(parcels->by_rank);
      if (std::ranges::none_of(parcels_, &std::vector<std::string>::empty)) deliver_parcels();
    } else if (std::holds_alternative<Farewell>(message)) {
      ++farewell_count_;
    } else {
      end({1, fmt::format("rank {} sent a message that makes no sense here", rank)});
    }
  }

  void deliver_parcels() {
    for (int rank = 0; rank < size_; ++rank) {
      Parcels delivery;
      for (auto& sent : parcels_) delivery.by_rank.push_back(std::move(sent[rank]));
      links_[rank].send(std::move(delivery));
    }
    parcels_.assign(size_, {});
  }

  /// Only the first ending counts.
  void end(Ending ending) {
    if (ending_) return;
    ending_ = std::move(ending);
    admission_seconds_ = std::min(admission_seconds_, kLatecomerSeconds);
  }

  /// Launchers kill a job when its first rank exits, so none is let go until all have printed.
  void announce() {
    std::set<std::string> informed_hosts;
    if (ending_->author != kNoRank) informed_hosts.insert(hellos_[ending_->author].host);
    for (int rank = 0; rank < size_; ++rank) {
      if (!links_[rank].is_open()) continue;
      const bool first_on_host = informed_hosts.insert(hellos_[rank].host).second;
      links_[rank].send(verdict_for(rank, first_on_host || !placement_.shares_output));
    }
    for (double left = kFarewellSeconds;
         left > 0 && farewell_count_ < std::ranges::count_if(links_, &Link::is_open);) {
      until_beat_ = std::min(until_beat_, left);
      left -= wait();
      listen();
    }
  }

  Verdict verdict_for(int rank, bool has_own_output) const {
    const auto& [status, text, author, lost_rank] = *ending_;
    if (lost_rank) return {status, text, true};
    if (rank == author) return {status, fmt::format("rank {}: {}", rank, text)};
    if (status == 0 || !has_own_output) return {status};
    if (author == kNoRank) return {status, text};
    return {status, fmt::format("rank {} stops because rank {} failed; its output has the reason",
                                rank, author)};
  }

  Placement placement_;
  int size_;
  double beat_seconds_;
  Log log_;
  std::optional<Lobby> lobby_;
  std::string last_refusal_;
  bool noted_outsider_ = false;

  // By rank.
  std::vector<Link> links_;
  std::vector<Hello> hellos_;
  std::vector<bool> arrived_;
  std::vector<RankState> states_;
  std::vector<std::vector<std::string>> parcels_;
  std::vector<pollfd> interests_;

  AwakeClock awake_;
  double until_beat_ = 0;
  double admission_seconds_;  // What is left of the time for ranks to arrive.
  std::optional<Ending> ending_;
  int farewell_count_ = 0;
};

}  // namespace

void coordinate(const Placement& placement, Lobby lobby, Lobby::Arrival own, const Log& log) {
  Coordinator(placement, std::move(lobby), log).run(std::move(own));
}

}  // namespace bevatron
