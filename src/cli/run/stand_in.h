#pragma once

// What bevatron does when a script calls it under another program's name.

#include <span>
#include <string_view>

#include "cli/run/session.h"
#include "comm/child_processes.h"

namespace bevatron {

bool is_stand_in(std::string_view program);

/// The stand-ins that a script with this text gets.
Words stand_ins_for(std::string_view script);

/// Returns the exit status, unless the process has become the real program.
int run_stand_in(std::string_view program, std::span<const std::string> arguments);

/// The command of a task, inside the session. A Python named by its path is stood in for too.
Program task_program(const Session& session, std::span<const std::string> command,
                     Environment environment);

/// Whether srun or mpirun is played by its first task alone, and not run.
bool rehearses(std::string_view launcher, const RunOptions& options, const Environment& outside);

}  // namespace bevatron
