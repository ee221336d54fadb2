#pragma once

#include "checkpoint/checkpoint.h"
#include "comm/mesh.h"
#include "config/findings.h"
#include "train/run_schedule.h"

namespace bevatron {

/// The checkpoint's Retro settings as the flags change them. Nothing for a plain decoder.
/// `saved` may be null.
std::optional<RetroConfig> read_retro(const Flags& flags, const CheckpointInfo* saved,
                                      Findings& findings);

void check_retro_model(const ModelSpec& model, const Flags& flags, const CheckpointInfo* saved,
                       Findings& findings);
void check_retro_layout(const Flags& flags, const ModelSpec& model, const MeshShape& mesh,
                        Findings& findings);

/// --retro-cyclic-train-iters. Call it once the learning rate has been read from `schedule`.
void read_cyclic_length(RunSchedule& schedule, const Flags& flags, bool is_retro,
                        Findings& findings);

}  // namespace bevatron
