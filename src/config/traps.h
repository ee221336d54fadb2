#pragma once

#include <string_view>

#include "comm/placement.h"
#include "config/findings.h"

namespace bevatron {

/// How `bevatron run` hands its own warnings to the trainer or the plan, one on each line.
inline constexpr std::string_view kLaunchWarningsVariable = "BEVATRON_LAUNCH_WARNINGS";

/// Set by `bevatron run` if no GPUs were listed before the script began.
inline constexpr std::string_view kNoGpusListedVariable = "BEVATRON_RUN_NO_GPUS_LISTED";

/// Looks for what launch scripts often do that is valid, and yet unlikely to be meant.
void check_traps(const Flags& flags, const Environment& environment, Findings& findings);

/// A message for each path that still has a placeholder, unless something really has that name.
std::vector<std::string> placeholder_faults(const Flags& flags);

/// "NAME=VALUE" of a variable that gives the process GPUs; empty if there is none.
std::string gpu_listing(const Environment& environment);

/// The first thing in `text` that looks like "<path to data>"; empty if there is none.
std::string_view find_placeholder(std::string_view text);

}  // namespace bevatron
