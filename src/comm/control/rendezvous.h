#pragma once

#include <deque>
#include <vector>

#include "base/log.h"
#include "comm/control/link.h"

// How the ranks find rank 0.

namespace bevatron {

/// Before the user hears that ranks are still waiting for each other.
inline constexpr double kRemindSeconds = 15;

/// Rank 0's listening socket: on loopback if the master's address says that the job is local.
Socket listen_for_ranks(const Placement& placement);

/// Dials until this job's coordinator answers, and returns the link with its Greeting taken.
Link reach_coordinator(const Placement& placement, double patience_seconds, const Log& log);

/// Holds those who connect until they say who they are. Whoever sends nonsense, stays silent or is
/// crowded out by newer callers is dropped, and nobody else notices.
class Lobby {
 public:
  struct Arrival {
    Link link;
    Hello hello;
  };

  Lobby(Socket listener, std::string job_id, int world_size);

  /// Takes a link that needs no Greeting: rank 0's own.
  void add(Link link) { callers_.push_back({std::move(link)}); }
  void add_interests(std::vector<pollfd>& interests) const;
  /// Those who have said Hello since the last call, `seconds` ago.
  std::vector<Arrival> collect(double seconds);

 private:
  struct Caller {
    Link link;
    double waited_seconds = 0;
  };

  void accept_callers();

  Socket listener_;
  std::string job_id_;
  size_t capacity_;
  std::deque<Caller> callers_;
};

}  // namespace bevatron
