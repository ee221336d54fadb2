#pragma once

#include "comm/mesh.h"
#include "config/deepspeed_file.h"
#include "config/findings.h"
#include "train/run_schedule.h"

namespace bevatron {

/// Batch sizes, the run's length and the curriculum. Whatever the problems, the result's methods
/// are safe to call; a batch size that is missing reads as 1.
RunSchedule read_run_schedule(const Flags& flags, const DeepSpeedFile& deepspeed,
                              int64_t seq_length, int dp, Findings& findings);

/// An interleaved pipeline runs microbatches in rounds of one per stage.
void check_interleaving(const RunSchedule& schedule, const MeshShape& mesh, Findings& findings);

/// The same two checks for the sizes of --step-batch-size-schedule that the run has yet to take.
/// `interleaved_stages` is 1 for any other pipeline.
void check_batches_ahead(const RunSchedule& schedule, const TrainingState* resumed, int dp,
                         int interleaved_stages, Findings& findings);

/// Offsets inside a microbatch are 32-bit.
void check_microbatch_tokens(int64_t micro_batch, int64_t seq_length, Findings& findings,
                             std::string_view flag = "--micro-batch-size");

}  // namespace bevatron
