#pragma once

#include <cstdint>
#include <optional>

namespace bevatron {

enum class DecayStyle { constant, linear, cosine, inverse_square_root, wsd };
enum class WsdDecayStyle { exponential, linear, cosine, minus_sqrt };
enum class WeightDecayStyle { constant, linear, cosine };

/// Lengths are in samples; flags that count iterations are multiplied by the global batch size.
struct LrScheduleConfig {
  double max_lr = 0;
  double min_lr = 0;
  double initial_lr = 0;
  double warmup_samples = 0;  ///< Fractional under --lr-warmup-fraction.
  int64_t decay_samples = 0;
  DecayStyle style = DecayStyle::linear;
  int64_t wsd_decay_samples = 0;
  WsdDecayStyle wsd_style = WsdDecayStyle::exponential;
  /// Megatron-DeepSpeed's lengths in tokens, which replace those in samples.
  std::optional<int64_t> decay_tokens;
  std::optional<int64_t> warmup_tokens;
  /// For the word embedding and the output matrix, in place of the first two.
  std::optional<double> vocabulary_max_lr;
  std::optional<double> vocabulary_min_lr;

  double start_weight_decay = 0.01;
  double end_weight_decay = 0.01;
  int64_t weight_decay_samples = 0;
  WeightDecayStyle weight_decay_style = WeightDecayStyle::constant;

  bool operator==(const LrScheduleConfig&) const = default;
};

/// How far the applied steps have come. A skipped step does not move it.
struct LrPosition {
  int64_t samples = 0;
  int64_t tokens = 0;
  int64_t tokens_at_warmup_end = 0;
};

struct StepRates {
  double lr = 0;
  double vocabulary_lr = 0;
  double weight_decay = 0;
};

class LrSchedule {
 public:
  explicit LrSchedule(const LrScheduleConfig& config, const LrPosition& position = {})
      : config_(config), position_(position) {}

  /// For the next step.
  double learning_rate() const;
  double weight_decay() const;
  StepRates rates() const;

  /// Counts an applied step of `samples`. `tokens_before` is the run's token count before that
  /// step: as in Megatron-DeepSpeed, schedules in tokens lag by one step.
  void advance(int64_t samples, int64_t tokens_before);

  const LrScheduleConfig& config() const { return config_; }
  const LrPosition& position() const { return position_; }

 private:
  LrScheduleConfig config_;
  LrPosition position_;
};

}  // namespace bevatron
