#pragma once

#include <vector>

#include "train/train_config.h"

// Samples that have the sizes of a run's, for one microbatch. No file is read.

namespace bevatron {

/// The largest that the flags allow: `length` tokens, all trained, with every neighbour and tile.
Sample largest_sample(const TrainConfig& config, int64_t length);

/// The length of the run's longest training step, which a curriculum may keep below --seq-length.
int64_t longest_step(const RunSchedule& schedule);

/// A microbatch with as many tokens, and as many trained ones, as any that the run will meet. Empty
/// unless the run is on records that have been read.
std::vector<Sample> fullest_records(const TrainConfig& config);

}  // namespace bevatron
