#pragma once

#include <vector>

#include "base/log.h"
#include "comm/child_processes.h"
#include "launch/python_call.h"

namespace bevatron {

/// What takes the place of one call of an entry point.
struct TrainerProcesses {
  int world_size = 1;
  int first_rank = 0;
  /// A `bevatron train` for each rank from the first, or one that starts them all, or one
  /// `bevatron plan`. Empty where --world-size leaves this caller nothing to do.
  std::vector<Program> programs;
};

/// `call.flags` are final. Throws a UsageError if the script's launch cannot work.
TrainerProcesses trainer_processes(const PythonCall& call, const RunOptions& options,
                                   const Environment& environment, const Log& log);

}  // namespace bevatron
