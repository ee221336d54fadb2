#pragma once

#include "checkpoint/checkpoint.h"

namespace bevatron {

/// Opens one result of find_checkpoints.
std::unique_ptr<Checkpoint> open_checkpoint(const Path& folder, const Log& log);

/// The same for a caller that wants only its info(), and so can do without a folder's weights.
std::unique_ptr<Checkpoint> open_description(const Path& folder, const Log& log);

/// The first of find_checkpoints(folder) that opens, with a warning for each damaged one before it.
/// A folder with no checkpoint is an error.
std::unique_ptr<Checkpoint> open_best_checkpoint(const Path& folder, const Log& log);

}  // namespace bevatron
