#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/parts.h"
#include "data/sources/data_history.h"
#include "optim/loss_scaler.h"
#include "optim/lr_schedule.h"
#include "optim/optimizer_config.h"
#include "tensor/dtype.h"

namespace bevatron {

/// How far a run has come, skipped steps included.
struct Progress {
  int64_t iteration = 0;
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t valid_samples = 0;
};

struct AdamSettings {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
};

/// The numbers that go with the tensors of an update rule's state.
struct OptimizerProgress {
  int64_t steps = 0;
  LrScheduleConfig schedule;
  LrPosition schedule_position;
  std::optional<LossScaleState> loss_scale;  ///< Absent unless the scale was dynamic.
  /// A resume takes these from its flags, but an export to Megatron cannot hold Adam without them.
  std::optional<AdamSettings> adam;
  std::optional<std::string> rule_name;  ///< Absent for Adam.

  const UpdateRule& rule() const { return *find_update_rule(rule_name.value_or("adam")); }
  void record_rule(const OptimizerConfig& config) {
    if (config.rule->name == "adam") {
      adam = {config.settings[0], config.settings[1], config.settings[2]};
    } else {
      rule_name = config.rule->name;
    }
  }
};

/// All that a resume needs besides tensors.
struct TrainingState {
  Progress progress;
  std::optional<OptimizerProgress> optimizer;  ///< Absent where the optimizer was not saved.
  /// Dropout is a function of the seed and the sample, so this is the whole random state.
  uint64_t seed = 0;
  std::optional<LoaderOrder> order;
  int64_t seq_length = 0;
  std::vector<std::string> flags;     ///< The command line, by which a rerun knows its run.
  std::optional<EpochLayout> epochs;  ///< In instruction tuning.
  std::optional<uint64_t> origin;  ///< The fingerprint of the checkpoint that the run began from.
  /// Absent from other trainers' and from format versions 1 and 2.
  std::optional<DataHistory> data;
  /// Where `data` is absent: the run's length in samples, for which its order was made.
  std::optional<int64_t> planned_samples;
  std::optional<bool> per_token_loss;
  /// What defines the run although `flags` do not show it.
  std::optional<std::vector<DataFact>> implied;
  std::optional<DType> precision;    ///< Of the run's weights and activations: f32, bf16 or f16.
  std::optional<bool> local_layers;  ///< Megatron Core ran it, or would, with its local layers.
};

}  // namespace bevatron
