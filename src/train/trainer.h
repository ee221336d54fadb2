#pragma once

#include <functional>

#include "backend/backend.h"
#include "base/stopwatch.h"
#include "train/stop_request.h"
#include "train/train_config.h"

namespace bevatron {

/// Where a rank trains.
struct TrainSite {
  Backend& backend;
  Mesh& mesh;
  int sharing_ranks = 1;  ///< How many use this rank's device, itself included.
  /// Of the ranks, the first writes what happens and, as in Megatron, the last writes the numbers.
  Log log;
  const StopRequest* stop = nullptr;  ///< Optional.
  Stopwatch since_start;
  std::function<void()> after_step;  ///< Optional.
};

/// Fails if files of the data are missing. A rank checks this before it joins, so that a stray one
/// cannot end the job.
void check_data_present(const TrainConfig& config);

/// Runs a whole job on this rank: starts or resumes, trains, evaluates and saves. Collective.
void train(const TrainConfig& config, const TrainSite& site);

}  // namespace bevatron
