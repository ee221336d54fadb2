#pragma once

// Programs that only run another command: `uv run`, `nsys profile`, `numactl` and their like.

#include "launch/python_call.h"

namespace bevatron {

/// Whether `PROGRAM run` puts the Python of its own environment ahead of the shims.
bool manages_python(std::string_view program);
/// One of those, or a profiler, a binder of memory or a container's runtime.
bool is_runner(std::string_view program);

struct RunCommand {
  size_t start = 0;  ///< Among the runner's arguments.
  Words words;
  bool reaches_entry_point = false;
  bool is_shell = false;  ///< It may reach one, too.
  Path folder;            ///< Where it is to run; empty for here.
};

/// The first Python, launcher, shell or further runner among the arguments. Their options are not
/// read, since each has hundreds.
std::optional<RunCommand> find_run_command(std::string_view runner,
                                           std::span<const std::string> arguments,
                                           const CallContext& context);

}  // namespace bevatron
