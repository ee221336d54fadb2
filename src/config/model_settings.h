#pragma once

#include "checkpoint/checkpoint.h"
#include "config/findings.h"
#include "models/spec.h"

namespace bevatron {

/// --seq-length, or else the checkpoint's (`saved` may be null). 0 after a problem.
int64_t read_seq_length(const Flags& flags, const CheckpointInfo* saved, Findings& findings);

/// The model that the flags describe, on top of the checkpoint's if there is one. A size that is
/// missing stays 0. `seq_length` is 0 where there is none to check. With --dataset it is
/// the length of a record.
ModelSpec read_model(const Flags& flags, const CheckpointInfo* saved, int64_t vocab_size,
                     int64_t seq_length, Findings& findings);

}  // namespace bevatron
