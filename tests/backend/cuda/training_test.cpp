// Whole steps, which give the backend the operands that models really have.

#include <gtest/gtest.h>

#include <map>

#include "backend/cuda/host_gpu.h"
#include "train/rig.h"

namespace bevatron::cuda {
namespace {

constexpr int kSteps = 3;

/// `after_step` is called after each.
std::vector<StepRecord> train(
    Backend& backend, const TrainConfig& config, const std::function<void()>& after_step = [] {}) {
  Mesh mesh;
  Model model(config.model, config.execution, backend, mesh, config.optimizer.buckets());
  Learner learner(config, model, backend, mesh);
  learner.optimizer().initialize(config.seed);
  model.seed_dropout(config.seed);
  const test::TextSource source(config);
  const RunSchedule& schedule = config.schedule;
  std::vector<StepRecord> records;
  for (Progress progress; records.size() < kSteps; progress = records.back().progress) {
    const BatchRequest request =
        batch_request(model, mesh, progress.samples, schedule.global_batch, schedule.micro_batch);
    records.push_back(learner.step(progress, {schedule.global_batch, schedule.seq_length},
                                   load_microbatches(source, request)));
    after_step();
  }
  return records;
}

void expect_training_as_on_cpu(HostMachine& machine, const TrainConfig& config, double tolerance) {
  cpu::CpuBackend cpu(1);
  const std::vector<StepRecord> expected = train(cpu, config);
  std::vector<int> waits;
  const std::vector<StepRecord> actual =
      train(*make_host_backend(machine, {.may_fall_back = false}), config,
            [&] { waits.push_back(std::exchange(machine.waits, 0)); });
  for (int step = 0; step < kSteps; ++step) {
    EXPECT_NEAR(actual[step].loss / expected[step].loss, 1, tolerance) << step;
    EXPECT_NEAR(actual[step].grad_norm / expected[step].grad_norm, 1, 10 * tolerance) << step;
  }
  EXPECT_LE(waits.back(), 1);
}

TEST(CudaTraining, Fp32GptWithDropoutIsTheCpus) {
  TrainConfig config = test::small_gpt();
  config.model.hidden_dropout = config.model.attention_dropout = 0.1;
  HostMachine machine;
  expect_training_as_on_cpu(machine, config, 1e-5);
  EXPECT_EQ(machine.fused_calls, 0);
}

TEST(CudaTraining, Bf16LlamaWithFusedAttentionIsTheCpus) {
  TrainConfig config = test::small_llama();
  config.execution.dtype = DType::bf16;
  HostMachine machine;
  expect_training_as_on_cpu(machine, config, 2e-3);
  EXPECT_GT(machine.fused_calls, 0);
  EXPECT_EQ(machine.log.warnings, "");
}

TEST(CudaTraining, TheOptionsOfTheLayersAreTheCpus) {
  for (TrainConfig config : {test::small_with_options(), test::small_with_other_options()}) {
    HostMachine machine;
    config.model.residual_multiplier.reset();
    expect_training_as_on_cpu(machine, config, 1e-5);
    config.execution.dtype = DType::bf16;
    // Otherwise the normed branches magnify bf16's rounding from step to step.
    config.model.residual_multiplier = 0.1;
    expect_training_as_on_cpu(machine, config, 2e-3);
  }
}

TEST(CudaTraining, DeltaNetIsTheCpus) {
  TrainConfig config = test::small_llama();
  config.model.norm.epsilon = 1e-2;  // Or the norm of a small head magnifies every rounding.
  config.model.delta_net_layers = {{0}};
  config.model.delta_net = {.key_heads = 1, .value_heads = 2, .key_size = 6, .value_size = 10};
  HostMachine machine;
  expect_training_as_on_cpu(machine, config, 1e-5);
  config.execution.dtype = DType::bf16;
  expect_training_as_on_cpu(machine, config, 2e-3);
}

TEST(CudaTraining, LatentAttentionAndLookAheadAreTheCpus) {
  TrainConfig config = test::small_llama();
  config.model.kv_groups = config.model.heads;
  config.model.latent = LatentShape{.query_rank = 7,
                                    .key_value_rank = 9,
                                    .plain_size = 4,
                                    .rotary_size = 4,
                                    .value_size = 5,
                                    .normed = true};
  config.model.look_ahead.depths = 2;
  HostMachine machine;
  expect_training_as_on_cpu(machine, config, 1e-5);
  config.execution.dtype = DType::bf16;
  expect_training_as_on_cpu(machine, config, 2e-3);
}

TEST(CudaTraining, Fp8GptStaysOnTheFp8Units) {
  TrainConfig config = test::small_gpt();
  config.model.ffn_hidden = 32;
  config.execution.dtype = DType::bf16;
  config.execution.fp8.emplace();
  HostMachine machine;
  expect_training_as_on_cpu(machine, config, 1e-2);
  EXPECT_GT(machine.fp8_products, 0);
  EXPECT_EQ(3 * machine.quick_products, machine.fp8_products);  // Only the forward ones.
  EXPECT_EQ(machine.log.warnings, "");
}

TEST(CudaTraining, Fp8OperandsAreTransposedAsTheyAreCast) {
  TrainConfig config = test::small_gpt();
  config.model.ffn_hidden = 32;
  config.schedule.seq_length = 8;
  config.execution.dtype = DType::bf16;
  config.execution.fp8.emplace();
  for (const bool keep : {false, true}) {  // Or else the weights still take a pass.
    config.execution.keep_cheap_values = keep;
    HostMachine machine;
    expect_training_as_on_cpu(machine, config, 1e-2);
    EXPECT_EQ(std::ranges::any_of(machine.kernels_run,
                                  [](const std::string& name) {
                                    return name.find("TransposeBytes") != std::string::npos;
                                  }),
              !keep);
  }
}

// At its true size, and so with its true buckets and chunks of logits.
TEST(CudaTraining, AStepOfGpt2WithoutDropoutTakesAtMost500Launches) {
  // The stand-ins see calls, not NVIDIA's kernels. A product counts as one, and so does cuDNN's
  // forward pass. Its backward pass counts as four: a clearing, two small kernels and the large
  // one.
  constexpr int kMoreInAttentionBackward = 3;
  TrainConfig config = test::small_gpt();
  config.model = {.layers = 12,
                  .hidden = 768,
                  .ffn_hidden = 3072,
                  .heads = 12,
                  .kv_groups = 12,
                  .head_size = 64,
                  .vocab_size = 50304,
                  .max_positions = 1024,
                  .hidden_dropout = 0,
                  .attention_dropout = 0};
  config.schedule = {.micro_batch = 16, .global_batch = 16, .seq_length = 1024};
  config.optimizer.bucket_elements = BucketPolicy().elements;
  config.execution.dtype = DType::bf16;
  for (const bool keep : {false, true}) {
    config.execution.keep_cheap_values = keep;
    HostMachine machine;
    std::map<std::string, int> calls;
    std::map<std::string, int> step;
    machine.queue = [&](const char* call, auto&&...) { ++calls[call]; };
    train(*make_idle_backend(machine), config, [&] {
      step = std::exchange(calls, {});
      step["kernels"] = std::exchange(machine.launches, 0);
      step["copies"] = std::exchange(machine.copies, 0);
    });
    EXPECT_EQ(step["cublasLtMatmul"], 3 * (4 * 12 + 4));  // The logits come in four chunks.
    EXPECT_EQ(step["cudnnBackendExecute"], 2 * 12);
    int launches = kMoreInAttentionBackward * 12;
    for (const auto& [kind, count] : step) launches += count;
    EXPECT_LE(launches, 500) << testing::PrintToString(step);
    RecordProperty(keep ? "keeping" : "replaying",
                   fmt::format("{} {}", launches, testing::PrintToString(step)));
  }
}

}  // namespace
}  // namespace bevatron::cuda
