#pragma once

// What bevatron does when a script calls it under another program's name.

#include <span>
#include <string_view>

#include "comm/child_processes.h"
#include "launch/session.h"

namespace bevatron {

bool is_shim(std::string_view program);

/// The shims that a script with this text gets.
Words shims_for(std::string_view script);

/// Returns the exit status, unless the process has become the real program.
int run_shim(std::string_view program, std::span<const std::string> arguments);

/// The command of a task, inside the session. A Python named by its path is stood in for too.
Program task_program(const Session& session, std::span<const std::string> command,
                     Environment environment);

/// Whether srun or mpirun is played by its first task alone, and not run.
bool rehearses(std::string_view launcher, const RunOptions& options, const Environment& outside);

}  // namespace bevatron
