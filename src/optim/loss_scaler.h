#pragma once

#include <cstdint>

namespace bevatron {

enum class LossScaleRule { fixed, megatron, deepspeed, deepspeed_zero };

/// The default, a fixed scale of 1, is what fp32 and bf16 use.
struct LossScaleConfig {
  LossScaleRule rule = LossScaleRule::fixed;
  double initial = 1;
  double minimum = 1;
  int64_t window = 1000;
  int64_t hysteresis = 2;
};

struct LossScaleState {
  double scale = 1;
  int64_t clean_steps = 0;  ///< Since the last overflow.
  int64_t hysteresis_left = 0;
};

class LossScaler {
 public:
  explicit LossScaler(const LossScaleConfig& config);

  double scale() const { return state_.scale; }
  /// Whether further overflows can still lower the scale.
  bool can_shrink() const;
  void update(bool overflow);

  const LossScaleState& state() const { return state_; }
  /// Continues a saved run. A fixed scale stays as configured.
  void restore(const LossScaleState& state);

 private:
  LossScaleConfig config_;
  LossScaleState state_;
};

}  // namespace bevatron
