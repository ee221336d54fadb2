#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"
#include "base/log.h"
#include "nn/experts/load_ledger.h"
#include "objectives/objective.h"
#include "train/run_schedule.h"

namespace bevatron {

struct ReportConfig {
  int64_t log_interval = 100;
  bool compact = false;         ///< Short lines by the clock, in place of Megatron's.
  bool names_interval = false;  ///< The user gave it, so short lines come then too.
  bool validates_first = false;
  bool throughput = false;
  bool params_norm = false;
  bool num_zeros = false;
  bool consumed_tokens = false;  ///< Megatron-DeepSpeed's extra fields and tags.
  Path metrics_file;
  Path tensorboard_folder;
  int64_t tensorboard_interval = 1;
  bool tensorboard_timers = false;
  bool tensorboard_perplexity = false;
};

struct StepRecord {
  Progress progress;  ///< After the step.
  StepSize size;
  double loss = 0;
  double grad_norm = 0;   ///< Before clipping.
  double lr = 0;          ///< The one that this step used.
  double next_lr = 0;     ///< The one that Megatron's log line shows.
  double loss_scale = 1;  ///< The one that this step used.
  double next_loss_scale = 1;
  bool skipped = false;
  double seconds = 0;
  double flops_per_rank = 0;
  std::optional<double> params_norm;
  std::optional<int64_t> num_zeros;
  /// The objective's details, and the other terms of the loss without their coefficients.
  std::vector<NamedLoss> side_losses;
  std::optional<ExpertLoads> expert_loads;
};

/// When a loss was measured: at an interval, or on the validation or test set at the end.
enum class Evaluation { interval, final_valid, final_test };

/// One place where a run's numbers go.
class Reporter {
 public:
  virtual ~Reporter() = default;
  virtual void step(const StepRecord& record) = 0;
  /// No step follows, be it at the end of the schedule or before.
  virtual void steps_ended() {}
  virtual void evaluation(Evaluation when, const Progress& progress, const Score& score) = 0;
  /// A benchmark's scores, such as `acc`.
  virtual void task(const Progress& progress, const std::string& name,
                    const std::vector<NamedLoss>& metrics) = 0;
};

/// Megatron's log lines on `log`, plus the metrics file and TensorBoard where configured.
std::unique_ptr<Reporter> make_reporter(const ReportConfig& config, const RunSchedule& schedule,
                                        const Log& log);

}  // namespace bevatron
