#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "checkpoint/training_state.h"
#include "data/pretraining_data.h"

namespace bevatron {

/// --rampup-batch-size
struct BatchRampup {
  int64_t start = 0;
  int64_t increment = 0;
  int64_t samples = 0;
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

struct StepSize {
  int64_t batch_size = 0;
  int64_t seq_length = 0;
};

/// `done`, and then one step of `size`.
constexpr Progress after_step(Progress done, const StepSize& size) {
  done.iteration += 1;
  done.samples += size.batch_size;
  done.tokens += size.batch_size * size.seq_length;
  return done;
}

/// How large each step is, and when the run evaluates and ends.
struct RunSchedule {
  int64_t micro_batch = 0;
  int64_t global_batch = 0;
  int64_t seq_length = 0;
  std::optional<BatchRampup> rampup;
  std::optional<Curriculum> curriculum;

  /// Exactly one of these two is set.
  std::optional<int64_t> train_iters;
  std::optional<int64_t> train_samples;
  std::optional<int64_t> train_tokens;  ///< May end the run sooner.
  int64_t eval_interval = 1000;
  int64_t eval_iters = 100;

  /// Megatron's train_iters, also where the length is given in samples.
  int64_t total_iterations() const;
  /// The step that follows `done`.
  StepSize next_step(const Progress& done) const;
  bool finished(const Progress& done) const;
  /// How many samples each part of the data must supply.
  PerPart<int64_t> requested_samples() const;
};

}  // namespace bevatron
