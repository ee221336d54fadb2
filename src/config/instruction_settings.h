#pragma once

#include "config/loading.h"

namespace bevatron {

/// Whether the data is records of instructions, and not preprocessed text.
bool reads_instructions(const Flags& flags);

/// The most tokens that a record may have, one more than the model is given of it: the last is only
/// a label. `saved` may be null. 0 after a problem.
int64_t read_record_length(const Flags& flags, const CheckpointInfo* saved, Findings& findings);

}  // namespace bevatron
