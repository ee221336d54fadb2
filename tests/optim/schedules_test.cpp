#include <gtest/gtest.h>

#include <cmath>
#include <string_view>
#include <vector>

#include "optim/loss_scaler.h"
#include "optim/lr_schedule.h"

namespace bevatron {
namespace {

double rate_at(const LrScheduleConfig& config, int64_t samples) {
  return LrSchedule(config, {.samples = samples}).learning_rate();
}

LrScheduleConfig warm_then(DecayStyle style) {
  return {.max_lr = 5, .min_lr = 1, .warmup_samples = 10, .decay_samples = 110, .style = style};
}

TEST(LrSchedule, WarmsUpFromTheInitialRate) {
  LrScheduleConfig config = warm_then(DecayStyle::cosine);
  EXPECT_EQ(rate_at(config, 0), 0);
  EXPECT_DOUBLE_EQ(rate_at(config, 4), 2);
  EXPECT_DOUBLE_EQ(rate_at(config, 10), 5);
  config.initial_lr = 3;
  EXPECT_DOUBLE_EQ(rate_at(config, 5), 4);
}

TEST(LrSchedule, DecaysInEachStyle) {
  EXPECT_DOUBLE_EQ(rate_at(warm_then(DecayStyle::linear), 35), 4);
  EXPECT_DOUBLE_EQ(rate_at(warm_then(DecayStyle::cosine), 35), 3 + std::sqrt(2.0));
  EXPECT_DOUBLE_EQ(rate_at(warm_then(DecayStyle::inverse_square_root), 40), 2.5);
  EXPECT_EQ(rate_at(warm_then(DecayStyle::constant), 1000), 5);
  for (const auto style :
       {DecayStyle::linear, DecayStyle::cosine, DecayStyle::inverse_square_root, DecayStyle::wsd}) {
    EXPECT_EQ(rate_at(warm_then(style), 111), 1);
  }
}

TEST(LrSchedule, WsdHoldsAndThenDecays) {
  LrScheduleConfig config = warm_then(DecayStyle::wsd);
  config.wsd_decay_samples = 20;
  EXPECT_EQ(rate_at(config, 90), 5);
  EXPECT_DOUBLE_EQ(rate_at(config, 100), 1 + 4 * (std::sqrt(2.0) - 1));
  EXPECT_DOUBLE_EQ(rate_at(config, 110), 1);
  config.wsd_style = WsdDecayStyle::linear;
  EXPECT_DOUBLE_EQ(rate_at(config, 95), 4);
  config.wsd_style = WsdDecayStyle::cosine;
  EXPECT_DOUBLE_EQ(rate_at(config, 95), 3 + std::sqrt(2.0));
}

TEST(LrSchedule, AnEmptyDecayIsFinite) { EXPECT_EQ(rate_at({.max_lr = 5, .min_lr = 1}, 0), 1); }

TEST(LrSchedule, DecayInTokensStartsWhereWarmUpEndedIfAStepLandsThere) {
  LrScheduleConfig config = warm_then(DecayStyle::linear);
  config.decay_tokens = 1100;
  LrSchedule landing(config);
  landing.advance(5, 0);
  landing.advance(5, 100);
  landing.advance(5, 600);
  EXPECT_DOUBLE_EQ(landing.learning_rate(), 3);
  EXPECT_EQ(LrSchedule(config, landing.position()).learning_rate(), landing.learning_rate());

  LrSchedule passing(config);
  passing.advance(8, 0);
  passing.advance(8, 550);
  EXPECT_DOUBLE_EQ(passing.learning_rate(), 3);
}

TEST(LrSchedule, WarmsUpInTokens) {
  const LrScheduleConfig config{.max_lr = 4, .decay_tokens = 300, .warmup_tokens = 100};
  EXPECT_DOUBLE_EQ(LrSchedule(config, {.samples = 9, .tokens = 25}).learning_rate(), 1);
  EXPECT_DOUBLE_EQ(LrSchedule(config, {.samples = 9, .tokens = 250}).learning_rate(), 1);
}

TEST(LrSchedule, WeightDecayGrows) {
  LrScheduleConfig config{.start_weight_decay = 1,
                          .end_weight_decay = 5,
                          .weight_decay_samples = 100,
                          .weight_decay_style = WeightDecayStyle::linear};
  const auto decay_at = [&](int64_t n) {
    return LrSchedule(config, {.samples = n}).weight_decay();
  };
  EXPECT_DOUBLE_EQ(decay_at(25), 2);
  config.weight_decay_style = WeightDecayStyle::cosine;
  EXPECT_DOUBLE_EQ(decay_at(0), 1);
  EXPECT_DOUBLE_EQ(decay_at(25), 3 - std::sqrt(2.0));
  EXPECT_EQ(decay_at(101), 5);
}

/// The scale after each step; 'x' is an overflow.
std::vector<double> scales(LossScaler& scaler, std::string_view steps) {
  std::vector<double> after;
  for (const char step : steps) {
    scaler.update(step == 'x');
    after.push_back(scaler.scale());
  }
  return after;
}

LossScaler dynamic_scaler(LossScaleRule rule) {
  return LossScaler({.rule = rule, .initial = 16, .minimum = 2, .window = 2, .hysteresis = 2});
}

TEST(LossScaler, MegatronRefillsHysteresisOnlyWhenItDoubles) {
  LossScaler scaler = dynamic_scaler(LossScaleRule::megatron);
  EXPECT_EQ(scales(scaler, "x.xx..x"), (std::vector<double>{16, 16, 8, 4, 4, 8, 8}));
}

TEST(LossScaler, DeepSpeedWithoutZeroHasNoHysteresisAndDoublesAStepLater) {
  LossScaler scaler = dynamic_scaler(LossScaleRule::deepspeed);
  EXPECT_EQ(scales(scaler, "x....."), (std::vector<double>{8, 8, 8, 16, 16, 32}));
}

TEST(LossScaler, StaysBetweenItsMinimumAndTheLargestFloat) {
  LossScaler scaler = dynamic_scaler(LossScaleRule::deepspeed_zero);
  EXPECT_TRUE(scaler.can_shrink());
  EXPECT_EQ(scales(scaler, "xxxxxx").back(), 2);
  EXPECT_FALSE(scaler.can_shrink());
  EXPECT_TRUE(std::isfinite(static_cast<float>(scales(scaler, std::string(1000, '.')).back())));
}

TEST(LossScaler, ContinuesFromItsState) {
  LossScaler first = dynamic_scaler(LossScaleRule::megatron);
  scales(first, "xx.");
  LossScaler resumed = dynamic_scaler(LossScaleRule::megatron);
  resumed.restore(first.state());
  EXPECT_EQ(scales(resumed, ".xx.."), scales(first, ".xx.."));
}

TEST(LossScaler, AFixedScaleNeverMoves) {
  LossScaler scaler({.initial = 128, .window = 1});
  scaler.restore({.scale = 4});
  EXPECT_EQ(scales(scaler, "xxx."), std::vector<double>(4, 128));
  EXPECT_FALSE(scaler.can_shrink());
}

}  // namespace
}  // namespace bevatron
