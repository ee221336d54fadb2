#pragma once

#include "config/loading.h"
#include "train/train_config.h"

namespace bevatron {

/// The run that the same command saved in --save; or else --load, --pretrained-checkpoint or a
/// fresh start. Any other checkpoint in --save needs --overwrite. The commands that take a run's
/// flags get the source that `train` would.
Source read_training_source(const Flags& flags, Findings& findings, const Log& log);

LoadConfig read_load_config(const Flags& flags, const Source& source, Findings& findings);

}  // namespace bevatron
