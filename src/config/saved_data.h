#pragma once

#include "config/loading.h"
#include "config/vocabulary.h"
#include "train/train_config.h"

// What the command line knows about the data of the run that it resumes.

namespace bevatron {

/// For a run on text that has no history: the length in samples that its order was made for, where
/// the checkpoint tells.
std::optional<int64_t> planned_length(const TrainingState& state);

/// Sets the fields of `load` that are about data. For a checkpoint without a history, that reads
/// the data sets that its command named, if they are still there.
void read_data_change(LoadConfig& load, const Flags& flags, const Source& source);

/// A problem if a resumed run is given a tokenizer with other tokens, without --new-data.
void check_same_tokens(const Flags& flags, const Source& source, const Vocabulary& vocabulary,
                       Findings& findings);

/// The history with which `train` would go on over this data; null if it would resume no run.
std::shared_ptr<const DataHistory> history_to_resume(const Flags& flags, const Source& source,
                                                     const DataSource& data,
                                                     const DataSettings& settings, int64_t samples);

}  // namespace bevatron
