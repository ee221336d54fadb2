#pragma once

#include "config/findings.h"
#include "train/run_schedule.h"

namespace bevatron {

/// After the sizes of training's batches, which those of validation have by default.
void read_validation_batches(RunSchedule& schedule, const Flags& flags, int dp, Findings& findings);

/// Whether `dp` replicas can share a batch of validation; if not, that is a problem.
bool check_validation_batches(const RunSchedule& schedule, int dp, Findings& findings);

}  // namespace bevatron
