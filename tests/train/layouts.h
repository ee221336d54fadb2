#pragma once

#include "train/rig.h"

// Runs whose ranks are threads; tests/e2e repeats the main ones with processes.

namespace bevatron::test {

struct RankResult {
  std::vector<StepRecord> steps;
  double valid_loss = 0;
  NamedValues weights;
  int64_t peak_bytes = 0;
};

std::vector<RankResult> run(const TrainConfig& config, const BatchSource& source, int steps = 3);
TrainConfig on_one_rank(TrainConfig config);
/// Returns the ranks' results.
std::vector<RankResult> expect_same_as_one_rank(const TrainConfig& config,
                                                const BatchSource& source);

}  // namespace bevatron::test
