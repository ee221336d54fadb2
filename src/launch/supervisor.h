#pragma once

#include <optional>

#include "comm/child_processes.h"
#include "launch/session.h"

namespace bevatron {

struct ScriptOutcome {
  /// As a shell would give it. Absent if the script was ended early, as it is after a plan.
  std::optional<int> script_status;
  /// The first failure of a trainer, or else 0. Absent if none was started.
  std::optional<int> trainer_status;
  bool was_stopped = false;  ///< By a signal to this process.
  Words passed_on;           ///< The files that the real Python ran.
};

/// Runs `script` until it and every trainer that it starts have ended, shows what the shims
/// report, and passes requests to stop on to the trainers. Unless the session `trains`, the script
/// has no standard input or output, and is ended after its first call of an entry point.
ScriptOutcome supervise(const Session& session, Program script, bool trains);

}  // namespace bevatron
