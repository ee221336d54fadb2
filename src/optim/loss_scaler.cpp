#include "optim/loss_scaler.h"

#include <algorithm>

namespace bevatron {
namespace {

// The scale multiplies fp32 values, so it must stay finite as one.
constexpr double kLargestScale = 0x1p127;

/// Whether this overflow halves the scale; one that does not uses up hysteresis.
bool overflow_halves(LossScaleRule rule, LossScaleState& state) {
  if (rule == LossScaleRule::deepspeed) return true;  // Without ZeRO it has no hysteresis.
  if (state.hysteresis_left <= 1) return true;
  --state.hysteresis_left;
  return false;
}

/// Whether the clean step that was just counted doubles the scale.
bool clean_step_doubles(const LossScaleConfig& config, int64_t clean_steps) {
  // Without ZeRO, DeepSpeed counts the first clean step after an overflow as number zero.
  const int64_t counted = clean_steps - (config.rule == LossScaleRule::deepspeed ? 1 : 0);
  return counted > 0 && counted % config.window == 0;
}

}  // namespace

LossScaler::LossScaler(const LossScaleConfig& config)
    : config_(config), state_{.scale = config.initial, .hysteresis_left = config.hysteresis} {}

bool LossScaler::can_shrink() const {
  return config_.rule != LossScaleRule::fixed && state_.scale > config_.minimum;
}

void LossScaler::update(bool overflow) {
  if (config_.rule == LossScaleRule::fixed) return;
  if (overflow) {
    state_.clean_steps = 0;
    if (overflow_halves(config_.rule, state_)) {
      state_.scale = std::max(state_.scale / 2, config_.minimum);
    }
  } else if (clean_step_doubles(config_, ++state_.clean_steps)) {
    state_.scale = std::min(state_.scale * 2, kLargestScale);
    state_.hysteresis_left = config_.hysteresis;
  }
}

void LossScaler::restore(const LossScaleState& state) {
  if (config_.rule != LossScaleRule::fixed) state_ = state;
}

}  // namespace bevatron
