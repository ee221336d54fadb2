#pragma once

#include "config/findings.h"
#include "tasks/scoring.h"
#include "train/train_config.h"

namespace bevatron {

struct Vocabulary;

/// `eval --task`
struct TaskEvalConfig {
  ModelSpec model;
  ExecutionConfig execution;
  MeshShape mesh;
  TokenizerSpec tokenizer;
  std::vector<Path> candidates;
  tasks::TaskSuite suite;
};

/// Whether `eval` is asked for tasks. With --data-folder, --task is a flag of Retro's scripts.
bool evaluates_tasks(const Flags& flags);

/// As the functions of configs.h. It reads all the records.
TaskEvalConfig task_eval_config(const Flags& flags, int world_size, const Log& log);

/// --eval-task, for a run whose other settings are read.
void read_training_tasks(TrainConfig& config, const Vocabulary& vocabulary, Findings& findings);

}  // namespace bevatron
