#include "optim/lr_schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace bevatron {
namespace {

/// Falls from 1 to 0 as `progress` goes from 0 to 1.
double half_cosine(double progress) { return 0.5 * (std::cos(std::numbers::pi * progress) + 1); }

/// Where a run stands between the end of warm-up and the end of decay, in samples or in tokens.
struct DecaySpan {
  double now = 0;
  double start = 0;
  double end = 0;

  double progress() const { return end > start ? std::max(now - start, 0.0) / (end - start) : 1; }
};

DecaySpan decay_span(const LrScheduleConfig& config, const LrPosition& position) {
  if (!config.decay_tokens) {
    return {static_cast<double>(position.samples), config.warmup_samples,
            static_cast<double>(config.decay_samples)};
  }
  return {static_cast<double>(position.tokens),
          static_cast<double>(config.warmup_tokens.value_or(position.tokens_at_warmup_end)),
          static_cast<double>(*config.decay_tokens)};
}

/// 1 through the stable phase, then falling to 0.
double wsd_factor(const LrScheduleConfig& config, const DecaySpan& span) {
  const auto length = static_cast<double>(config.wsd_decay_samples);
  if (span.now <= span.end - length) return 1;
  const double progress = (span.now - (span.end - length)) / length;
  switch (config.wsd_style) {
    case WsdDecayStyle::linear: return 1 - progress;
    case WsdDecayStyle::cosine: return half_cosine(progress);
    case WsdDecayStyle::minus_sqrt: return 1 - std::sqrt(progress);
    default: return 2 * std::pow(0.5, progress) - 1;
  }
}

}  // namespace

double LrSchedule::learning_rate() const {
  const bool in_tokens = config_.warmup_tokens.has_value();
  const auto done = static_cast<double>(in_tokens ? position_.tokens : position_.samples);
  const double warmup =
      in_tokens ? static_cast<double>(*config_.warmup_tokens) : config_.warmup_samples;
  if (warmup > 0 && done <= warmup) {
    return config_.initial_lr + (config_.max_lr - config_.initial_lr) * done / warmup;
  }
  if (config_.style == DecayStyle::constant) return config_.max_lr;

  const DecaySpan span = decay_span(config_, position_);
  if (span.now > span.end) return config_.min_lr;
  const double range = config_.max_lr - config_.min_lr;
  switch (config_.style) {
    case DecayStyle::inverse_square_root:
      return std::max(config_.min_lr, config_.max_lr * std::sqrt(std::max(warmup, 1.0)) /
                                          std::sqrt(std::max(done, 1.0)));
    case DecayStyle::cosine: return config_.min_lr + half_cosine(span.progress()) * range;
    case DecayStyle::wsd: return config_.min_lr + wsd_factor(config_, span) * range;
    default: return config_.min_lr + (1 - span.progress()) * range;
  }
}

double LrSchedule::weight_decay() const {
  if (config_.weight_decay_style == WeightDecayStyle::constant ||
      position_.samples >= config_.weight_decay_samples) {
    return config_.end_weight_decay;
  }
  const double progress =
      static_cast<double>(position_.samples) / static_cast<double>(config_.weight_decay_samples);
  const double factor =
      config_.weight_decay_style == WeightDecayStyle::linear ? progress : half_cosine(1 - progress);
  return config_.start_weight_decay +
         factor * (config_.end_weight_decay - config_.start_weight_decay);
}

StepRates LrSchedule::rates() const {
  LrScheduleConfig vocabulary = config_;
  vocabulary.max_lr = config_.vocabulary_max_lr.value_or(config_.max_lr);
  vocabulary.min_lr = config_.vocabulary_min_lr.value_or(config_.min_lr);
  return {learning_rate(), LrSchedule(vocabulary, position_).learning_rate(), weight_decay()};
}

void LrSchedule::advance(int64_t samples, int64_t tokens_before) {
  position_.samples += samples;
  position_.tokens = tokens_before;
  // Megatron-DeepSpeed notes the end of warm-up only if a step lands on it exactly; otherwise its
  // decay in tokens counts from zero.
  if (static_cast<double>(position_.samples) == config_.warmup_samples) {
    position_.tokens_at_warmup_end = tokens_before;
  }
}

}  // namespace bevatron
