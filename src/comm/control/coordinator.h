#pragma once

#include "base/log.h"
#include "comm/control/handshake.h"

namespace bevatron {

/// Runs a job's control plane, on a thread of rank 0: admits the ranks, checks that they agree,
/// passes their parcels on, watches them, and tells each how the job has ended. Being the only one
/// to decide that, it can tell the first failure from its echoes.
///
/// `own` is rank 0, which from here on is a rank like any other.
void coordinate(const Placement& placement, Lobby lobby, Lobby::Arrival own, const Log& log);

/// How long a job that has failed before it began waits to tell the ranks that are still to come.
inline constexpr double kLatecomerSeconds = 5;

}  // namespace bevatron
