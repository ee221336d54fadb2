#include "config/validation_batches.h"

#include "config/schedule_settings.h"

namespace bevatron {

void read_validation_batches(RunSchedule& schedule, const Flags& flags, int dp,
                             Findings& findings) {
  schedule.own_eval_batch = flags.integer("--eval-global-batch-size");
  schedule.own_eval_micro_batch = flags.integer("--eval-micro-batch-size");
  schedule.first_eval_iteration = flags.integer("--start-eval-at-iter").value_or(0);
  if (schedule.own_eval_micro_batch) {
    check_microbatch_tokens(*schedule.own_eval_micro_batch, schedule.seq_length, findings,
                            "--eval-micro-batch-size");
  }
  if (check_validation_batches(schedule, dp, findings)) return;
  schedule.own_eval_batch = schedule.own_eval_micro_batch = std::nullopt;
}

bool check_validation_batches(const RunSchedule& schedule, int dp, Findings& findings) {
  const int64_t round = schedule.eval_micro_batch() * dp;
  const bool has_own_sizes = schedule.own_eval_batch || schedule.own_eval_micro_batch;
  if (!has_own_sizes || round == 0 || schedule.eval_batch() % round == 0) return true;
  findings.problem(
      "a batch of validation has {} samples, which is not a multiple of its micro batch size {} x "
      "{} data-parallel ranks; change --eval-global-batch-size or --eval-micro-batch-size",
      schedule.eval_batch(), schedule.eval_micro_batch(), dp);
  return false;
}

}  // namespace bevatron
