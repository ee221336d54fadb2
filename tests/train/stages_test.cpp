// Stages of any size, and the recomputation of single modules.

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <random>

#include "train/layouts.h"

namespace bevatron::test {
namespace {

TEST(Stages, OfAnySizeMatchOneRank) {
  for (unsigned seed = 0; seed < 16; ++seed) {
    std::mt19937 random(seed);
    const auto pick = [&](int low, int high) {
      return low + static_cast<int>(random() % (high - low + 1));
    };
    TrainConfig config = pick(0, 1) == 0 ? small_gpt() : small_llama();
    MeshShape& mesh = config.mesh = {.pp = pick(2, 4), .dp = pick(1, 2)};
    PipelineSplit& split = config.execution.pipeline;
    split.chunks_per_rank = pick(1, 2);
    split.microbatch_group = pick(mesh.pp, 5);
    // So few layers leave stages, and whole ranks, with nothing.
    config.model.layers = 3;
    split.stage_layers.resize(int64_t{mesh.pp} * split.chunks_per_rank);
    for (int layer = 0; layer < 3; ++layer)
      ++split.stage_layers[random() % split.stage_layers.size()];
    config.model.hidden_dropout = 0.1;
    if (config.model.positions == PositionKind::rotary) config.model.look_ahead = {pick(0, 1), 0.5};
    config.execution.recompute = {static_cast<RecomputeMode>(pick(0, 3)), pick(1, 2)};
    config.optimizer.sharding = static_cast<OptimizerSharding>(seed % 4);
    config.schedule.micro_batch = 1;
    config.schedule.global_batch = int64_t{mesh.dp} * pick(3, 9);
    SCOPED_TRACE(fmt::format("seed {}: {}", seed, fmt::join(split.stage_layers, " ")));
    expect_same_as_one_rank(config, TextSource(config));
  }
}

/// Four layers: latent attention or a DeltaNet, each with an MLP or with experts.
TrainConfig with_every_module() {
  TrainConfig config = small_llama();
  ModelSpec& model = config.model;
  model.layers = 4;
  model.kv_groups = model.heads;
  model.latent = LatentShape{7, 6, 4, 4, 10, true};
  model.delta_net_layers = {{0, 1}};
  model.delta_net = {.key_heads = 4, .value_heads = 4, .key_size = 6, .value_size = 5};
  model.expert_layers = LayerSet::every(model.layers, 2);
  model.mixture = {.experts = 4, .width = 12, .balancing = {.microbatch_loss = 0.1}};
  model.mixture.shared_width = 10;
  model.mixture.shared_gate = true;
  model.look_ahead = {1, 0.5};
  model.hidden_dropout = model.attention_dropout = 0.1;
  config.schedule = {.micro_batch = 4, .global_batch = 4, .seq_length = 24};
  return config;
}

void expect_same_bits(const RankResult& actual, const RankResult& expected) {
  EXPECT_EQ(actual.weights, expected.weights);
  const StepRecord& step = actual.steps.back();
  EXPECT_EQ(step.loss, expected.steps.back().loss);
  for (size_t i = 0; i < step.side_losses.size(); ++i)
    EXPECT_EQ(step.side_losses[i].value, expected.steps.back().side_losses.at(i).value);
}

TEST(RecomputedModules, EachSavesMemoryAndChangesNoBit) {
  TrainConfig config = with_every_module();
  config.execution.keep_cheap_values = true;  // Or the DeltaNet's output is replayed anyway.
  const RankResult kept = run(config, TextSource(config), 2)[0];
  using Modules = RecomputedModules;
  int number = 0;
  for (bool Modules::* module :
       {&Modules::core, &Modules::latent_expansion, &Modules::delta_net_output, &Modules::mlp,
        &Modules::mixture, &Modules::shared_experts}) {
    SCOPED_TRACE(number++);
    config.execution.recompute = {.mode = RecomputeMode::selective, .modules = {}};
    config.execution.recompute.modules.*module = true;
    const RankResult recomputed = run(config, TextSource(config), 2)[0];
    expect_same_bits(recomputed, kept);
    EXPECT_LT(recomputed.peak_bytes, kept.peak_bytes);
  }
}

TEST(RecomputedModules, ChangeNoBitOnALayoutOrInFp8) {
  for (const Fp8Recipe recipe : {Fp8Recipe::delayed, Fp8Recipe::tensorwise, Fp8Recipe::blockwise}) {
    const bool first = recipe == Fp8Recipe::delayed;
    TrainConfig config = with_every_module();
    config.model.parallel_branches = first;
    config.model.mixture.shared_gate = !first;
    config.mesh = {.tp = 2, .cp = 2};
    config.mesh.experts = ExpertGrid{2, 2};
    config.optimizer.sharding = OptimizerSharding::weights;
    config.execution = {.dtype = DType::bf16,
                        .fp8 = Fp8Config{.recipe = recipe},
                        .sequence_parallel = true,
                        .context_exchanges = {first ? ContextExchange::p2p : ContextExchange::a2a}};
    const RankResult kept = run(config, TextSource(config), 2)[0];
    config.execution.recompute = {.mode = RecomputeMode::selective,
                                  .modules = {.core = first,
                                              .latent_expansion = true,
                                              .delta_net_output = true,
                                              .mlp = true,
                                              .mixture = recipe == Fp8Recipe::blockwise,
                                              .shared_experts = true}};
    expect_same_bits(run(config, TextSource(config), 2)[0], kept);
  }
}

}  // namespace
}  // namespace bevatron::test
