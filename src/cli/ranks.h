#pragma once

#include <functional>

#include "backend/backend.h"
#include "base/log.h"
#include "cli/flags/flags.h"
#include "comm/job.h"

namespace bevatron {

/// Runs a command as one rank of its job, or starts the ranks under --nproc, and returns the exit
/// status. `configure` checks the flags for the job's size and gives its shape; its log is `notes`
/// on one process of the job and silent on the others. `prepare` runs on each rank before any
/// thread is started.
struct RankCommand {
  Log notes;
  std::function<MeshShape(int world_size, const Log& log)> configure;
  std::function<void()> prepare;
  std::function<void(Job& job, Backend& backend)> body;
};

int run_on_ranks(const Flags& flags, const RankCommand& command);

}  // namespace bevatron
