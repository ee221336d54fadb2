#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "infer/batcher.h"
#include "tasks/task.h"

namespace bevatron::tasks {

/// Tasks, and how to run them.
struct TaskSuite {
  std::vector<Task> tasks;
  int64_t window = 0;  ///< As in TaskReading.
  BatchLimits limits;
};

struct TaskResult {
  /// Under lm-eval's names: acc, and acc_norm or LAMBADA's perplexity.
  std::vector<NamedLoss> metrics;
  std::vector<NamedLoss> standard_errors;            ///< Of the accuracies; NaN for one record.
  std::vector<std::vector<double>> log_likelihoods;  ///< Of each record's choices.
};

struct TaskSite {
  Model& model;
  const ModelSpec& spec;
  Backend& backend;
  Mesh& mesh;
  int sharing_ranks = 1;
  Log log;  ///< For progress.
  /// Optional. If it is false on a replica's first rank, all give up and return nothing.
  std::function<bool()> carry_on;
};

/// Throws a UsageError, on a replica's first rank, unless the caches have room for the longest
/// record. It runs no model. Collective.
void check_cache_room(const TaskSuite& suite, const TaskSite& site);

/// A result for each task, on every rank. The replicas share the records. Collective.
std::optional<std::vector<TaskResult>> score_tasks(const TaskSuite& suite, const TaskSite& site);

}  // namespace bevatron::tasks
