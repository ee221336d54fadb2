#pragma once

#include "base/log.h"
#include "comm/control/handshake.h"

// How the ranks find rank 0.

namespace bevatron {

/// Before the user hears that ranks are still waiting for each other.
inline constexpr double kRemindSeconds = 15;

/// Listens at the master's address. Where that is none which other hosts can reach, and the job is
/// known to have other hosts, it listens on every interface.
Lobby listen_for_ranks(const Placement& placement, const Secret& secret);

/// Why ranks may fail to find `lobby`, as a sentence or two.
std::string advice_on_missing_ranks(const Placement& placement, const Lobby& lobby);

/// Dials until this job's coordinator answers, and returns the sealed link.
Link reach_coordinator(const Placement& placement, const Secret& secret, double patience_seconds,
                       const Log& log);

}  // namespace bevatron
