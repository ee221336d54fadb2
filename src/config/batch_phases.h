#pragma once

#include "config/findings.h"
#include "train/run_schedule.h"

namespace bevatron {

/// --step-batch-size-schedule, whose thresholds count tokens. Empty without it, or after a problem.
std::vector<BatchPhase> read_batch_phases(const Flags& flags, int64_t seq_length,
                                          Findings& findings);

/// The phases that lie ahead after `consumed` samples must be multiples of `round`, which `what`
/// explains. Earlier ones need not, since a run may have moved to more ranks.
void check_batch_phases(const RunSchedule& schedule, int64_t consumed, int64_t round,
                        std::string_view what, Findings& findings);

}  // namespace bevatron
