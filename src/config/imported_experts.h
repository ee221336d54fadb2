#pragma once

#include "checkpoint/checkpoint.h"
#include "config/findings.h"

namespace bevatron {

/// Where the config.json that `saved` came with asks for a balancing loss or for noise that
/// training here would not give in the same way, a flag must say what to do instead.
void ask_about_imported_experts(const Flags& flags, const CheckpointInfo& saved,
                                Findings& findings);

}  // namespace bevatron
