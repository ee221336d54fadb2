#pragma once

#include "models/model.h"
#include "train/trainer.h"

namespace bevatron {

/// Measures a run's tasks between its steps. It changes nothing that training reads.
class TaskWatch {
 public:
  TaskWatch(const TrainConfig& config, const TrainSite& site, Model& model)
      : config_(config), site_(site), model_(model) {}

  /// Refuses, before any step, a cache that is too small for the tasks. Collective.
  void check() const;
  bool is_due(const Progress& done) const;
  /// Does nothing without tasks, or for a step that it has measured. A request to stop cuts it
  /// short. `reporter` may be null. Collective.
  void measure(const Progress& done, Reporter* reporter);

 private:
  const TrainConfig& config_;
  const TrainSite& site_;
  Model& model_;
  int64_t measured_ = -1;
};

}  // namespace bevatron
