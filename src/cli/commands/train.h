#pragma once

#include "config/flags/flags.h"
#include "train/train_config.h"

namespace bevatron {

/// As run_train, and leaves in `config` what the flags came to.
int train_as_told(const Flags& flags, TrainConfig& config);

}  // namespace bevatron
