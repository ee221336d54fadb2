#pragma once

#include <string_view>

#include "cli/config/findings.h"
#include "comm/launch.h"

namespace bevatron {

/// How `bevatron run` hands its own warnings to the trainer or the plan, one on each line.
inline constexpr std::string_view kLaunchWarningsVariable = "BEVATRON_LAUNCH_WARNINGS";

/// Warns of what launch scripts often do that is valid, and yet unlikely to be meant.
void warn_of_traps(const Flags& flags, const Environment& environment, Findings& findings);

/// The first thing in `text` that looks like "<path to data>"; empty if there is none.
std::string_view find_placeholder(std::string_view text);

}  // namespace bevatron
