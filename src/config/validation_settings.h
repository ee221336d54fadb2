#pragma once

#include "config/data_settings.h"
#include "train/train_config.h"

namespace bevatron {

/// Which parts of `data` a run measures whole, and what the sets of its validation blend are
/// called.
void read_validation(TrainConfig& config, const PretrainingDataConfig& data, const Flags& flags,
                     Findings& findings);

}  // namespace bevatron
