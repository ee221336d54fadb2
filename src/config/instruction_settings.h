#pragma once

#include <optional>

#include "config/loading.h"
#include "config/vocabulary.h"
#include "data/instruction_data.h"
#include "train/run_schedule.h"

namespace bevatron {

/// Whether the data is records of instructions, and not preprocessed text.
bool reads_instructions(const Flags& flags);

/// The most tokens that a record may have, one more than the model is given of it: the last is only
/// a label. `saved` may be null. 0 after a problem.
int64_t read_record_length(const Flags& flags, const CheckpointInfo* saved, Findings& findings);

/// Reads and tokenizes the files of the `wanted` parts, unless there is a problem already, and says
/// what was kept and dropped. Nothing without --dataset. The layout is left to plan_epochs.
std::optional<InstructionData> read_instructions(const Flags& flags, const Vocabulary& vocabulary,
                                                 const CheckpointInfo* saved, int64_t max_tokens,
                                                 const PerPart<bool>& wanted, Findings& findings);

/// Lays the training records out in epochs, and gives `schedule` its length. A resumed run takes
/// over its saved `order`, and must find the records and the batch size that it had.
void plan_epochs(InstructionData& data, RunSchedule& schedule, LoaderOrder& order,
                 const Flags& flags, const Source& source, Findings& findings);

}  // namespace bevatron
