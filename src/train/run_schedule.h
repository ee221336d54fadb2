#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/training_state.h"
#include "data/parts.h"

namespace bevatron {

/// --rampup-batch-size
struct BatchRampup {
  int64_t start = 0;
  int64_t increment = 0;
  int64_t samples = 0;
};

/// An entry of --step-batch-size-schedule.
struct BatchPhase {
  int64_t first_sample = 0;  ///< A step that begins here or later has this size.
  int64_t size = 0;
};

/// DeepSpeed's sequence-length curriculum.
struct Curriculum {
  int64_t min_length = 0;
  int64_t max_length = 0;
  /// fixed_linear (degree 1) and fixed_root.
  int64_t total_iterations = 0;
  int64_t length_step = 1;
  double root_degree = 1;
  /// fixed_discrete, if not empty: lengths[i] up to iteration last_iterations[i], then the last.
  std::vector<int64_t> lengths;
  std::vector<int64_t> last_iterations;

  /// Iterations count from 1.
  int64_t length_at(int64_t iteration) const;
};

/// What a global batch turned out to hold.
struct BatchContents {
  int64_t samples = 0;
  int64_t tokens = 0;
};

struct StepSize {
  int64_t batch_size = 0;
  int64_t seq_length = 0;
  /// Known once the step has run. Until then the batch is taken to be full.
  std::optional<BatchContents> contents;

  constexpr int64_t samples() const { return contents ? contents->samples : batch_size; }
  constexpr int64_t tokens() const { return contents ? contents->tokens : batch_size * seq_length; }
};

/// The passes over the records of instruction tuning.
struct Epochs {
  int64_t iterations = 1;  ///< Of each.
  /// Whether they are the run's unit, so that each ends with a validation and a checkpoint.
  bool counted = false;
  int64_t first_iteration = 0;  ///< The steps that were taken on other data.
};

/// `done`, and then one step of `size`.
constexpr Progress after_step(Progress done, const StepSize& size) {
  done.iteration += 1;
  done.samples += size.samples();
  done.tokens += size.tokens();
  return done;
}

/// How large each step is, and when the run evaluates and ends.
struct RunSchedule {
  int64_t micro_batch = 0;
  int64_t global_batch = 0;  ///< The largest, where steps differ.
  int64_t seq_length = 0;
  std::optional<BatchRampup> rampup;
  std::optional<Curriculum> curriculum;
  std::optional<Epochs> epochs;  ///< Excludes those two, and train_samples.

  /// Exactly one of these two is set.
  std::optional<int64_t> train_iters;
  std::optional<int64_t> train_samples;
  std::optional<int64_t> train_tokens;  ///< May end the run sooner.
  int64_t eval_interval = 1000;
  int64_t eval_iters = 100;
  int64_t first_eval_iteration = 0;
  /// Of validation and test, where they are not those of training.
  std::optional<int64_t> own_eval_batch;
  std::optional<int64_t> own_eval_micro_batch;
  /// Set where the data is laid out for another length than the run has.
  std::optional<PerPart<int64_t>> fixed_request;
  /// Rising from sample 0, or empty. They exclude `rampup` and `epochs`.
  std::vector<BatchPhase> phases;
  /// The batch that was asked for, where global_batch has been lowered to fit the ranks.
  std::optional<int64_t> asked_batch;
  PerPart<bool> measured_whole{};  ///< The parts of which each evaluation takes everything.

  int64_t eval_batch() const { return own_eval_batch.value_or(global_batch); }
  int64_t eval_micro_batch() const { return own_eval_micro_batch.value_or(micro_batch); }
  /// Every step then has `size` samples.
  void fix_batch(int64_t size);
  /// The samples that a length in steps stands for. The number of ranks does not change them.
  int64_t samples_in(int64_t iterations) const;
  /// Megatron's train_iters, also where the length is given in samples.
  int64_t total_iterations() const;
  /// The step that follows `done`.
  StepSize next_step(const Progress& done) const;
  /// The number in the BatchSource of that step's first sample.
  int64_t first_sample(const Progress& done) const;
  /// Whether `done` is the end of a counted epoch.
  bool ends_epoch(const Progress& done) const;
  bool finished(const Progress& done) const;
  /// How many samples each part of the data must supply.
  PerPart<int64_t> requested_samples() const;
};

}  // namespace bevatron
