#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/log.h"

namespace bevatron {

/// A run as its metrics file tells it. A value that is absent or null is NaN.
struct RunHistory {
  struct Step {
    int64_t iteration = 0;
    double loss = 0;
    double grad_norm = 0;
    double lr = 0;
    double samples = 0;  ///< Consumed so far, as are `tokens`.
    double tokens = 0;
    double seconds = 0;
    double step_tokens = 0;
    bool skipped = false;
    double dropped_tokens = 0;
    double max_expert_load = 0;
    std::vector<double> side_losses;  ///< By their place in `side_loss_names`; it may end early.
  };
  struct Validation {
    int64_t iteration = 0;
    double loss = 0;
    std::map<std::string, double> by_set;
  };
  struct Loads {
    int64_t iteration = 0;
    std::vector<std::vector<double>> by_layer;  ///< Each has a count for every expert.
  };

  std::string name;
  std::vector<Step> steps;  ///< By rising iteration, as are `validations`.
  std::vector<Validation> validations;
  /// By "TASK: METRIC", with the score in the place of a loss.
  std::map<std::string, std::vector<Validation>> task_scores;
  std::vector<std::string> side_loss_names;
  Loads last_loads;  ///< Of the last step that lists them, if any does.
};

/// Where a run went back to a checkpoint, the later lines replace those that it repeated. Lines
/// that cannot be read, such as one cut short by a crash, are counted in a warning.
RunHistory read_history(const Path& file, const Log& log);

}  // namespace bevatron
