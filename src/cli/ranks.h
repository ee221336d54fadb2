#pragma once

#include <functional>

#include "backend/backend.h"
#include "base/log.h"
#include "comm/job.h"
#include "config/flags/flags.h"

namespace bevatron {

/// What a command's flags ask of the machines.
struct RankNeeds {
  MeshShape mesh;
  DType dtype = DType::f32;
};

struct RankCommand {
  Log notes;
  /// Checks the flags for the job's size. `log` is `notes` on one process, and silent on the
  /// others.
  std::function<RankNeeds(int world_size, const Log& log)> configure;
  /// Optional; runs on each rank before any thread is started.
  std::function<void()> prepare;
  std::function<void(Job& job, Backend& backend)> body;
};

/// Runs a command as one rank of its job, or starts the ranks under --nproc. Returns the exit
/// status.
int run_on_ranks(const Flags& flags, const RankCommand& command);

}  // namespace bevatron
