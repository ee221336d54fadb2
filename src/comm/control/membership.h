#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "base/log.h"
#include "comm/control/link.h"

namespace bevatron {

/// A rank's tie to the coordinator, tended by a thread that runs whatever the main thread does.
/// When the job fails, that thread prints this rank's part of the news, interrupts communication
/// and, unless the main thread comes to finish() within a second, exits the process.
class Membership {
 public:
  /// The communication to watch. Both are called on the membership's thread.
  struct Hooks {
    std::function<Activity()> activity;
    std::function<void(const std::string& reason)> interrupt;
  };

  /// Finds the coordinator, which rank 0 starts here, and says `hello`. From then on the
  /// caller must come to finish().
  Membership(const Placement& placement, const Secret& secret, Hello hello, const Log& log);

  // These two block until every rank has got as far, and throw if the job ends first.
  Welcome await_welcome();
  /// Sends one short string to each rank and returns the one that each sent to this.
  std::vector<std::string> exchange(std::vector<std::string> parcels);

  /// This rank's address on the way to rank 0, or empty if it is on rank 0's host.
  const std::string& own_address() const { return own_address_; }
  void watch(Hooks hooks);

  /// Gives the job up to `seconds` to end for a reason that this rank does not know yet.
  void await_other_cause(double seconds);
  /// Ends the job with a failure ahead of finish(), from any thread. The first report counts.
  void report(RankOutcome failure);
  /// Reports how this rank's work ended, waits for the job to end, and returns its exit status.
  int finish(RankOutcome outcome);

 private:
  template <class Reply>
  Reply await(std::optional<Reply>& reply);

  void tend();
  Verdict await_verdict(std::unique_lock<std::mutex>& lock);
  void wait_for_coordinator(std::unique_lock<std::mutex>& lock, double seconds);
  void take_leave(std::unique_lock<std::mutex>& lock);
  void print(const Verdict& verdict) const;

  int rank_;
  double timeout_seconds_;
  std::string own_address_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Link link_;
  Hooks hooks_;
  std::optional<Welcome> welcome_;
  std::optional<Parcels> parcels_;
  std::optional<int> status_;
  bool finishing_ = false;

  std::jthread coordinator_;
  std::jthread thread_;
};

/// Writes "error: TEXT" to standard error in one piece.
void print_error(std::string_view text);

}  // namespace bevatron
