#pragma once

#include "config/loading.h"
#include "config/vocabulary.h"
#include "data/pretraining_data.h"

namespace bevatron {

/// With --data-folder: reads and tokenizes the sets that `data` names, unless there is a problem
/// already, and makes them the samples of its `wanted` parts.
void read_question_data(PretrainingDataConfig& data, const Flags& flags,
                        const Vocabulary& vocabulary, const Source& source,
                        const std::optional<RetroConfig>& retro, const PerPart<bool>& wanted,
                        Findings& findings);

/// --sft-template, else the checkpoint's, else the built-in one for Retro. Nothing after a problem.
std::optional<ChatTemplate> read_question_template(const Flags& flags, const Vocabulary& vocabulary,
                                                   const CheckpointInfo* saved, Findings& findings);

}  // namespace bevatron
