#include "train/run_schedule.h"

#include <algorithm>
#include <cmath>

namespace bevatron {
namespace {

/// The batch size after `consumed` samples, with Megatron's floating-point rounding.
int64_t batch_size_at(const RunSchedule& schedule, int64_t consumed) {
  if (const auto& phases = schedule.phases; !phases.empty())
    return (std::ranges::upper_bound(phases, consumed, {}, &BatchPhase::first_sample) - 1)->size;
  if (!schedule.rampup) return schedule.global_batch;
  const BatchRampup& ramp = *schedule.rampup;
  const int64_t increments = (schedule.global_batch - ramp.start) / ramp.increment;
  if (consumed > ramp.samples || ramp.samples == 0 || increments == 0) return schedule.global_batch;
  const double per_increment = static_cast<double>(ramp.samples) / static_cast<double>(increments);
  const auto taken = static_cast<int64_t>(static_cast<double>(consumed) / per_increment);
  return std::min(ramp.start + taken * ramp.increment, schedule.global_batch);
}

/// How many steps, at most `limit`, keep the batch size that the step after `consumed` has.
int64_t steps_of_equal_size(const RunSchedule& schedule, int64_t consumed, int64_t limit) {
  const int64_t size = batch_size_at(schedule, consumed);
  int64_t known = 1;
  while (known < limit) {
    const int64_t trial = known + (limit - known + 1) / 2;
    if (batch_size_at(schedule, consumed + (trial - 1) * size) == size) {
      known = trial;
    } else {
      limit = trial - 1;
    }
  }
  return known;
}

/// How far a run in phases has come once it has reached either limit.
Progress walk_phases(const std::vector<BatchPhase>& phases, int64_t iterations, int64_t samples) {
  Progress done;
  for (size_t k = 0; k < phases.size(); ++k) {
    const int64_t end =
        k + 1 < phases.size() ? std::min(phases[k + 1].first_sample, samples) : samples;
    if (done.samples >= end) continue;
    const int64_t steps =
        std::min(ceil_div(end - done.samples, phases[k].size), iterations - done.iteration);
    done.iteration += steps;
    done.samples += steps * phases[k].size;
  }
  return done;
}

constexpr int64_t kEndless = int64_t{1} << 62;

}  // namespace

int64_t Curriculum::length_at(int64_t iteration) const {
  if (!lengths.empty()) {
    const auto phase = std::ranges::lower_bound(last_iterations, iteration);
    return lengths[std::min<size_t>(phase - last_iterations.begin(), lengths.size() - 1)];
  }
  if (min_length >= max_length) return max_length;
  const double progress = std::pow(
      static_cast<double>(iteration) / static_cast<double>(total_iterations), 1 / root_degree);
  const double exact =
      progress * static_cast<double>(max_length - min_length) + static_cast<double>(min_length);
  const auto length =
      static_cast<int64_t>(std::min(exact, static_cast<double>(max_length + length_step)));
  return std::min(length - length % length_step, max_length);
}

void RunSchedule::fix_batch(int64_t size) {
  global_batch = size;
  rampup.reset();
  phases.clear();
  asked_batch.reset();
}

int64_t RunSchedule::samples_in(int64_t iterations) const {
  if (phases.empty()) return iterations * asked_batch.value_or(global_batch);
  return walk_phases(phases, iterations, kEndless).samples;
}

int64_t RunSchedule::total_iterations() const {
  if (train_iters) return *train_iters;
  if (!phases.empty()) return walk_phases(phases, kEndless, *train_samples).iteration;
  int64_t iterations = 0;
  int64_t consumed = 0;
  if (rampup) {
    const int64_t ramp_end = std::min(rampup->samples, *train_samples);
    while (consumed <= ramp_end) {
      const int64_t size = batch_size_at(*this, consumed);
      const int64_t limit =
          std::min((ramp_end - consumed) / size + 1, (*train_samples - consumed) / size);
      if (limit == 0) return iterations;  // The samples run out before the ramp does.
      const int64_t steps = steps_of_equal_size(*this, consumed, limit);
      iterations += steps;
      consumed += steps * size;
    }
  }
  return iterations + (train_samples.value() - consumed) / global_batch;
}

StepSize RunSchedule::next_step(const Progress& done) const {
  return {.batch_size = batch_size_at(*this, done.samples),
          .seq_length = curriculum ? std::min(curriculum->length_at(done.iteration + 1), seq_length)
                                   : seq_length};
}

int64_t RunSchedule::first_sample(const Progress& done) const {
  // The unused places of an epoch's last batch have numbers, but are not consumed.
  return epochs ? (done.iteration - epochs->first_iteration) * global_batch : done.samples;
}

bool RunSchedule::ends_epoch(const Progress& done) const {
  return epochs && epochs->counted &&
         (done.iteration - epochs->first_iteration) % epochs->iterations == 0;
}

bool RunSchedule::finished(const Progress& done) const {
  if (train_tokens && done.tokens >= *train_tokens) return true;
  // As in Megatron, the last step of a run in phases may go past its length.
  if (train_samples && !phases.empty()) return done.samples >= *train_samples;
  // Counting samples gives the same end as total_iterations(), and stays right for a run that was
  // resumed with another batch size.
  if (train_samples) return done.samples + batch_size_at(*this, done.samples) > *train_samples;
  return done.iteration >= *train_iters;
}

PerPart<int64_t> RunSchedule::requested_samples() const {
  if (fixed_request) return *fixed_request;
  const int64_t iterations = total_iterations();
  const int64_t unvalidated = std::clamp<int64_t>(first_eval_iteration - 1, 0, iterations);
  const int64_t evaluations =
      (eval_interval > 0 ? iterations / eval_interval - unvalidated / eval_interval : 0) + 1;
  return {train_samples ? *train_samples : samples_in(iterations),
          evaluations * eval_iters * eval_batch(), eval_iters * eval_batch()};
}

}  // namespace bevatron
