#pragma once

#include <vector>

#include "comm/child_processes.h"
#include "launch/session.h"

namespace bevatron {

/// It decides what reaches the user besides, or in place of, the script's own streams.
enum class Watched {
  trainer,   ///< Errors do. So do warnings, if the script sends them to a file.
  plan,      ///< All output does, and the script gets none.
  launcher,  ///< Nothing does: its tasks report for themselves.
};

/// Runs the programs as the ranks from `first_rank` on, and returns their exit status. They are
/// killed if `bevatron run` is.
int watch(const Session& session, std::vector<Program> programs, int first_rank, Watched what);

}  // namespace bevatron
