#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/saver.h"
#include "comm/mesh.h"
#include "data/sources/data_source.h"
#include "data/tokenizer.h"
#include "models/execution.h"
#include "models/spec.h"
#include "optim/loss_scaler.h"
#include "optim/lr_schedule.h"
#include "optim/optimizer_config.h"
#include "train/references.h"
#include "train/reporter.h"
#include "train/run_schedule.h"

namespace bevatron {

namespace tasks {
struct TaskSuite;
}  // namespace tasks

/// What to do when the saved learning-rate settings differ from the given ones.
enum class ScheduleConflict { refuse, use_given, use_saved };

struct LoadConfig {
  /// Best first; a damaged one gives way to the next. Only a resume has several, a fresh start
  /// none.
  std::vector<Path> candidates;
  bool weights_only = false;  ///< --finetune, or --pretrained-checkpoint in use.
  bool own = false;           ///< The candidates are in the folder that the run saves to.
  bool optimizer = true;      ///< False under --no-load-optim.
  bool random_state = true;   ///< False under --no-load-rng.
  bool new_data = false;      ///< --new-data
  /// What can be told of the data of a checkpoint that has no history.
  std::optional<DataHistory> assumed_history;
  std::optional<int64_t> planned_samples;  ///< The length that such a run was ordered for.
  ScheduleConflict schedule_conflict = ScheduleConflict::refuse;
};

/// A whole training run, checked and with every default filled in.
struct TrainConfig {
  ModelSpec model;
  bool vocab_may_be_padded = false;  ///< These two are as in the checkpoint that it comes from.
  std::string family;
  std::shared_ptr<const Heritage> heritage;
  ExecutionConfig execution;
  MeshShape mesh;
  TokenizerSpec tokenizer;
  DeclaredIds declared_ids;
  std::shared_ptr<const DataSource> data_source;
  DataSettings data;
  std::optional<ImageFormat> image_format;  ///< Of a model with a vision part.
  RunSchedule schedule;
  OptimizerConfig optimizer;
  LrScheduleConfig learning_rate;
  LossScaleConfig loss_scale;
  ReferenceConfig reference;
  bool per_token_loss = false;
  std::vector<DataFact> implied;  ///< See TrainingState.
  uint64_t seed = 1234;
  bool skip_training = false;  ///< Only run the final evaluations.

  LoadConfig load;
  std::optional<SaveConfig> save;
  int64_t save_interval = 0;
  bool save_optimizer = true;
  int64_t exit_interval = 0;  ///< 0 is never.
  double exit_after_seconds = 0;

  std::shared_ptr<const tasks::TaskSuite> tasks;  ///< Null without any.
  int64_t task_interval = 0;                      ///< 0 is only at the end.

  ReportConfig report;
  std::vector<std::string> validation_sets;  ///< Their names, where each has a loss of its own.
  std::vector<std::string> flags;            ///< The command line, to be kept in checkpoints.
};

}  // namespace bevatron
