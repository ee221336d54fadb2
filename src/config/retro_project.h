#pragma once

#include "base/log.h"
#include "config/flags/flags.h"

// The flags that a Retro project supplies. From the strongest to the weakest source: Megatron's
// config.json, the command line, what `bevatron retro` was last given, and Megatron's args.json.

namespace bevatron {

/// The command line with those flags in it, and each --retro-gpt-X turned into --X. What is added
/// or overridden is reported to `log`.
Flags with_project_flags(const Flags& flags, const Log& log);

/// Keeps the flags of `bevatron retro` that later commands need.
void remember_project_flags(const Flags& flags);

}  // namespace bevatron
