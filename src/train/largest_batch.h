#pragma once

#include <vector>

#include "train/train_config.h"

// Samples that have the sizes of a run's, for one microbatch.
namespace bevatron {

/// The largest that the flags allow: `length` tokens, all trained, with every attachment.
Sample largest_sample(const TrainConfig& config, int64_t length);

/// The length of the run's longest training step, which a curriculum may keep below --seq-length.
int64_t longest_step(const RunSchedule& schedule);

/// Where samples differ in size: a microbatch with as many tokens, and as many trained ones, as any
/// at the start of the run. Empty for other data, and for data that is absent or slow to read.
std::vector<Sample> fullest_microbatch(const TrainConfig& config);

}  // namespace bevatron
