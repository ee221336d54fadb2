#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "support/messages.h"
#include "tensor/host.h"
#include "train/rig.h"

namespace bevatron::test {
namespace {

NamedValues first_gradients(const TrainConfig& config, const BatchSource& source) {
  Mesh mesh;
  Rig rig(config, mesh);
  const double norm = rig.step(source).grad_norm;
  // The buffers hold the gradients times a factor that only the optimizer removes.
  NamedValues gradients = rig.values(StateKind::gradient);
  double squares = 0;
  for (const auto& [name, values] : gradients) {
    for (const double value : values) squares += value * value;
  }
  for (auto& [name, values] : gradients) {
    for (float& value : values) value *= norm / std::sqrt(squares);
  }
  return gradients;
}

void expect_close(const NamedValues& actual, const NamedValues& expected, double tolerance) {
  for (const auto& [name, values] : expected) {
    EXPECT_LT(relative_error(actual.at(name), values), tolerance) << name;
  }
}

TEST(Learner, PerTokenLossDoesNotDependOnTheMicrobatchSize) {
  TrainConfig config = small_llama();
  config.schedule = {.micro_batch = 2, .global_batch = 2, .seq_length = 32};
  TextSource source(config);
  source.edit = [](int64_t number, Sample& sample) {  // Answers of 1 and 31 tokens.
    std::fill_n(sample.loss_mask.begin(), number == 0 ? 31 : 1, 0.0F);
  };
  const NamedValues together = first_gradients(config, source);
  config.schedule.micro_batch = 1;
  const char* name = "output.weight";
  EXPECT_GT(relative_error(first_gradients(config, source).at(name), together.at(name)), 0.5);
  config.per_token_loss = true;
  expect_close(first_gradients(config, source), together, 1e-5);
}

TEST(Learner, ADocumentDoesNotSeeTheOneBeforeIt) {
  for (TrainConfig config : {small_gpt(), small_llama()}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      config.execution.dtype = dtype;
      config.model.max_positions = config.schedule.seq_length = 700;  // Several key blocks.
      config.schedule.global_batch = 2;
      Mesh mesh;
      Rig rig(config, mesh);
      const auto second_loss = [&](bool reset, int32_t first_token) {
        TextSource source(config);
        source.edit = [=](int64_t, Sample& sample) {
          std::fill_n(sample.tokens.begin(), 101, first_token);
          std::fill_n(sample.loss_mask.begin(), 101, 0.0F);
          if (reset) sample.segment_starts = {101};
        };
        return rig.evaluate(source);
      };
      EXPECT_EQ(second_loss(true, 1), second_loss(true, 2));
      EXPECT_NE(second_loss(false, 1), second_loss(false, 2));
    }
  }
}

// The loss is smooth for fixed dropout masks, so its slope along the gradient is the squared norm.
void expect_gradients_of_finite_differences(TrainConfig config, double step) {
  config.model.hidden_dropout = config.model.attention_dropout = 0.3;
  config.learning_rate.max_lr = 0;
  const TextSource source(config);
  Mesh mesh;
  Rig rig(config, mesh);
  const double norm = rig.step(source).grad_norm;
  const NamedValues gradients = rig.values(StateKind::gradient);
  const auto loss_after_moving = [&](double distance) {
    for (const TensorPiece& piece : rig.learner.optimizer().held_pieces(StateKind::master)) {
      const float* gradient = gradients.at(piece.name).data();
      for (float& value : piece.values.values<float>()) value += distance * *gradient++ / norm;
    }
    rig.progress = {};
    return rig.step(source).loss;
  };
  const double ahead = loss_after_moving(step);
  EXPECT_NEAR((ahead - loss_after_moving(-2 * step)) / (2 * step) / norm, 1, 2e-3);
}

TEST(Learner, GradientsUnderDropoutMatchFiniteDifferences) {
  TrainConfig with_options = small_with_options();
  with_options.model.untrained_id.reset();
  expect_gradients_of_finite_differences(small_gpt(), 0.01);
  // Norms after the branches curve the loss more.
  expect_gradients_of_finite_differences(with_options, 0.001);
  expect_gradients_of_finite_differences(small_with_other_options(), 0.001);
}

TEST(Learner, RotaryScalingFollowsEachSamplesOwnLength) {
  TrainConfig dynamic = small_llama();
  dynamic.schedule = {.micro_batch = 4, .global_batch = 4, .seq_length = 11};
  dynamic.per_token_loss = true;
  TextSource source(dynamic);
  for (const size_t row : {0, 1, 2}) source.rows[row].resize(5 + 2 * row);
  const char* name = "layers.0.attention.query.weight";
  const NamedValues unscaled = first_gradients(dynamic, source);

  TrainConfig long_rope = dynamic;
  const int64_t pairs = dynamic.model.head_size / 2;
  dynamic.model.rotary.dynamic = {.factor = 3, .original_positions = 6};
  long_rope.model.rotary.long_rope = {std::vector(pairs, 1.0), std::vector(pairs, 4.0), 6};
  for (TrainConfig config : {dynamic, long_rope}) {
    const NamedValues together = first_gradients(config, source);
    EXPECT_GT(relative_error(together.at(name), unscaled.at(name)), 0.01);
    config.schedule.micro_batch = 1;
    expect_close(first_gradients(config, source), together, 1e-5);
  }
}

TEST(Learner, TheOptionsTrainInEveryPrecision) {
  for (TrainConfig config : {small_with_options(), small_with_other_options()}) {
    const TextSource source(config);
    Mesh mesh;
    const StepRecord exact = Rig(config, mesh).step(source);
    for (const DType dtype : {DType::bf16, DType::f16}) {
      config.execution.dtype = dtype;
      const StepRecord narrow = Rig(config, mesh).step(source);
      EXPECT_NEAR(narrow.loss / exact.loss, 1, 2e-3);
      EXPECT_NEAR(narrow.grad_norm / exact.grad_norm, 1, 2e-2);
    }
  }
}

TEST(Learner, DropoutFollowsTheSampleAndIsOffInEvaluation) {
  TrainConfig config = small_gpt();
  config.learning_rate.max_lr = 0;
  const TextSource source(config, config.schedule.global_batch);
  Mesh mesh;
  const double plain = Rig(config, mesh).step(source).loss;
  config.model.hidden_dropout = 0.2;
  Rig rig(config, mesh);
  const double first = rig.step(source).loss;
  EXPECT_NE(first, plain);
  EXPECT_NE(first, rig.step(source).loss);
  EXPECT_EQ(rig.evaluate(source), plain);
}

TEST(Learner, RecomputationAndThreadsChangeNoBit) {
  for (const bool fp8 : {false, true}) {
    TrainConfig config = small_gpt();
    config.model.hidden_dropout = config.model.attention_dropout = 0.1;
    if (fp8) config.execution = {.dtype = DType::bf16, .fp8 = Fp8Config{}};
    const auto weights = [&](RecomputeMode mode, int threads) {
      config.execution.recompute.mode = mode;
      Mesh mesh;
      Rig rig(config, mesh, threads);
      for (int step = 0; step < 3; ++step) rig.step(TextSource(config));
      return rig.values(StateKind::master);
    };
    const NamedValues expected = weights(RecomputeMode::none, 1);
    for (const auto mode :
         {RecomputeMode::selective, RecomputeMode::uniform, RecomputeMode::block}) {
      EXPECT_TRUE(weights(mode, 3) == expected);
    }
  }
}

TEST(Learner, ASteadyStepTakesNoNewMemoryAndKeepsNone) {
  const TrainConfig config = small_llama();
  const TextSource source(config);
  Mesh mesh;
  Rig rig(config, mesh);
  for (int step = 0; step < 2; ++step) rig.step(source);
  const MemoryUse before = rig.backend.memory_use();
  for (int step = 0; step < 5; ++step) rig.step(source);
  EXPECT_EQ(rig.backend.memory_use().in_use, before.in_use);
  EXPECT_EQ(rig.backend.memory_use().peak, before.peak);
  EXPECT_EQ(rig.backend.memory_use().reserved, before.reserved);
}

TEST(Learner, NarrowTypesRoundButFollowFp32) {
  TrainConfig config = small_llama();
  const TextSource source(config);
  const NamedValues exact = first_gradients(config, source);
  for (const auto [dtype, tolerance] : {std::pair{DType::bf16, 0.05}, {DType::f16, 0.007}}) {
    config.execution.dtype = dtype;
    const NamedValues narrow = first_gradients(config, source);
    expect_close(narrow, exact, tolerance);
    EXPECT_GT(relative_error(narrow.at("output.weight"), exact.at("output.weight")),
              tolerance / 50);
  }
}

TEST(Learner, Fp8ScalesComeFromEarlierMicrobatchesOnly) {
  TrainConfig config = small_llama();
  config.execution.fp8 = Fp8Config{.margin = 1, .history_length = 8, .history_max = true};
  const TextSource source(config);
  Mesh mesh;
  Rig rig(config, mesh);
  const auto pieces = rig.model.fp8()->pieces();  // Scale and history of input, weight, gradient.
  rig.evaluate(source);
  EXPECT_EQ(element(pieces[0].values, 0), 1);

  rig.step(source);  // Four microbatches.
  const double limits[] = {448, 448, 57344};
  for (int role = 0; role < 3; ++role) {
    const auto history = pieces[2 * role + 1].values.values<float>();
    EXPECT_EQ(std::count(history.begin(), history.end(), 0), role == 1 ? 7 : 4);
    EXPECT_FLOAT_EQ(element(pieces[2 * role].values, 0),
                    limits[role] / 2 / *std::max_element(history.begin(), history.end()));
  }
}

TEST(Learner, AnOverflowSkipsTheUpdateAndHopelessOnesNameTheTensor) {
  TrainConfig config = small_llama();
  config.execution.dtype = DType::f16;
  config.loss_scale = {LossScaleRule::megatron, 0x1p34, 0x1p32, 1000, 1};
  config.learning_rate.warmup_samples = 80;
  const TextSource source(config);
  Mesh mesh;
  Rig rig(config, mesh);
  const NamedValues initial = rig.values(StateKind::master);
  const StepRecord record = rig.step(source);
  EXPECT_TRUE(record.skipped);
  EXPECT_EQ(record.next_loss_scale, 0x1p33);
  EXPECT_EQ(record.next_lr, 0);
  EXPECT_EQ(record.progress.samples, 8);
  EXPECT_TRUE(mentions(error_of([&] {
                         for (int step = 0; step < 20; ++step) rig.step(source);
                       }),
                       {"overflowed 10 times", "output.weight", "--bf16"}));
  EXPECT_TRUE(rig.values(StateKind::master) == initial);
}

}  // namespace
}  // namespace bevatron::test
