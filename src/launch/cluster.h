#pragma once

// srun and mpirun: reading their command lines, and doing without them. A cluster is rehearsed by
// running its first task alone, whose trainer then starts all the ranks on this machine.

#include <optional>
#include <span>
#include <string_view>

#include "comm/placement.h"
#include "launch/run_options.h"

namespace bevatron {

bool starts_tasks(std::string_view program);

struct TaskLaunch {
  size_t command_start = 0;  ///< Among the launcher's arguments.
  std::string output_file;   ///< Where srun is told to put the tasks' output.
  bool uses_container = false;
};

TaskLaunch read_task_launch(std::string_view program, std::span<const std::string> arguments);

/// Makes `environment` that of the first task which the launcher would start.
void enter_first_task(std::string_view program, std::span<const std::string> arguments,
                      Environment& environment);

/// Makes it that of a batch script with these #SBATCH options.
void enter_batch_job(std::span<const std::string> directives, Environment& environment);

/// After enter_first_task: how many tasks this one stands for, or 0 if the script does not say.
std::optional<int> rehearsed_tasks(const Environment& environment);

}  // namespace bevatron
