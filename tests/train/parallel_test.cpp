// Layouts against one rank.

#include <gtest/gtest.h>

#include <random>

#include "support/local_mesh.h"
#include "train/layouts.h"

namespace bevatron::test {
namespace {

TEST(Parallel, RandomLayoutsAndShapesMatchOneRank) {
  for (unsigned seed = 0; seed < 56; ++seed) {
    std::mt19937 random(seed);
    const auto pick = [&](int low, int high) {
      return low + static_cast<int>(random() % (high - low + 1));
    };
    TrainConfig config = pick(0, 1) == 0 ? small_gpt() : small_llama();
    if (seed >= 40) {
      config = seed % 2 == 0 ? small_with_options() : small_with_other_options();
      // Otherwise a deep stack of normed branches magnifies rounding from step to step.
      config.model.residual_multiplier = 0.1;
    }
    MeshShape& mesh = config.mesh;
    do {
      mesh = {pick(1, 3), pick(1, 3), pick(1, 3)};
    } while (mesh.world_size() > 8);

    ExecutionConfig& execution = config.execution;
    const int chunks = execution.pipeline.chunks_per_rank = mesh.pp > 1 ? pick(1, 3) : 1;
    ModelSpec& model = config.model;
    model.layers = mesh.pp * chunks * pick(1, 2);
    if (mesh.pp > 1 && pick(0, 1) == 1) {
      const int64_t first = chunks * pick(1, 3);
      model.layers += first - model.layers / mesh.pp;
      execution.pipeline.first_stage_layers = first;
    }
    execution.sequence_parallel = pick(0, 1) == 1;
    execution.partition_saved_inputs = pick(0, 1) == 1;
    execution.recompute = {static_cast<RecomputeMode>(pick(0, 3)), pick(1, 2)};
    config.optimizer.sharding = static_cast<OptimizerSharding>(pick(0, 2));
    config.optimizer.bucket_elements = pick(1, 3000);
    config.per_token_loss = pick(0, 1) == 1;

    model.kv_groups = mesh.tp * pick(1, 2);
    model.heads = model.kv_groups * pick(1, 2);
    model.head_size = 2 * pick(2, 5);
    model.hidden = pick(9, 30);
    model.ffn_hidden = mesh.tp * pick(3, 11);
    model.vocab_size = pick(5, 70);
    model.vocab_multiple = pick(1, 20);
    model.tied_output = pick(0, 1) == 1;
    model.hidden_dropout = model.attention_dropout = 0.1;
    config.schedule.seq_length = pick(5, 11);
    config.schedule.micro_batch = pick(1, 3);
    config.schedule.global_batch = config.schedule.micro_batch * mesh.dp * pick(1, 6);

    TextSource source(config);
    source.edit = [](int64_t number, Sample& sample) {
      sample.loss_mask[number % 5] = 0;
      if (number % 2 == 0) sample.segment_starts = {static_cast<int32_t>(1 + number % 3)};
    };
    SCOPED_TRACE(fmt::format("seed {}: tp {} pp {} dp {}", seed, mesh.tp, mesh.pp, mesh.dp));
    expect_same_as_one_rank(config, source);
  }
}

TEST(Parallel, LatentAttentionAndLookAheadMatchOneRank) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    std::mt19937 random(seed);
    const auto pick = [&](int low, int high) {
      return low + static_cast<int>(random() % (high - low + 1));
    };
    const auto toss = [&] { return pick(0, 1) == 1; };
    TrainConfig config = toss() ? small_gpt() : small_llama();
    MeshShape& mesh = config.mesh;
    do {
      mesh = {pick(1, 3), pick(1, 3), pick(1, 2)};
    } while (mesh.world_size() > 6);
    ExecutionConfig& execution = config.execution;
    execution.pipeline.chunks_per_rank = mesh.pp > 1 ? pick(1, 2) : 1;
    execution.sequence_parallel = toss();
    execution.partition_saved_inputs = toss();
    execution.recompute.mode = static_cast<RecomputeMode>(pick(0, 3));
    config.optimizer.sharding = static_cast<OptimizerSharding>(pick(0, 2));
    config.optimizer.bucket_elements = pick(1, 3000);
    config.per_token_loss = toss();
    config.schedule.global_batch = config.schedule.micro_batch * mesh.dp * pick(1, 4);

    ModelSpec& model = config.model;
    model.layers = int64_t{mesh.pp} * execution.pipeline.chunks_per_rank;
    model.heads = model.kv_groups = int64_t{mesh.tp} * pick(1, 2);
    const LatentShape shape{int64_t{7} * pick(0, 1), pick(5, 9),  pick(1, 5),
                            int64_t{2} * pick(1, 3), pick(2, 12), toss()};
    model.latent = shape;
    model.head_size = shape.plain_size + shape.rotary_size;
    model.positions = PositionKind::rotary;
    model.rotary.interleaved = toss();
    model.tied_output = toss();
    model.hidden_dropout = model.attention_dropout = 0.1;
    model.look_ahead = {pick(1, 3), 0.5, toss(), pick(0, 3) == 0};
    if (seed % 3 == 0) {
      model.expert_layers = LayerSet::every(model.layers, 1);
      model.mixture = {.experts = 4, .width = 6, .balancing = {.microbatch_loss = 0.1}};
      mesh.experts = ExpertGrid{mesh.tp, mesh.dp};
      execution.sequence_parallel = true;
    }

    TextSource source(config);
    source.edit = [](int64_t number, Sample& sample) {
      sample.loss_mask[number % 5] = 0;
      if (number % 2 == 0) sample.segment_starts = {static_cast<int32_t>(1 + number % 3)};
    };
    SCOPED_TRACE(fmt::format("seed {}: tp {} pp {} dp {}", seed, mesh.tp, mesh.pp, mesh.dp));
    const std::vector<NamedLoss> expected =
        run(on_one_rank(config), source, 1)[0].steps[0].side_losses;
    const std::vector<NamedLoss> actual =
        expect_same_as_one_rank(config, source)[0].steps[0].side_losses;
    ASSERT_EQ(std::ssize(actual), model.look_ahead.depths + (model.has_experts() ? 1 : 0));
    for (size_t i = 0; i < actual.size(); ++i)
      EXPECT_NEAR(actual[i].value / expected.at(i).value, 1, 1e-5) << actual[i].name;
  }
}

TEST(Parallel, PaddingOfTheVocabularyNeverEntersTheLoss) {
  for (const auto [tp, multiple] :
       {std::pair{2, 1}, {2, 128}, {4, 128}}) {  // The last has an empty shard.
    TrainConfig config = small_gpt();
    config.model.vocab_size = 257;
    const double unpadded = run(config, TextSource(config), 1).front().steps[0].loss;
    config.model.vocab_multiple = multiple;
    config.mesh.tp = tp;
    EXPECT_NEAR(expect_same_as_one_rank(config, TextSource(config))[0].steps[0].loss, unpadded,
                1e-5);
  }
}

TEST(Parallel, TiedEmbeddingsStayBitEqualAtBothEndsOfThePipeline) {
  for (const int dp : {2, 3}) {
    TrainConfig config = small_gpt();
    config.mesh = {.pp = 2, .dp = dp};
    config.schedule.global_batch = 12;
    config.optimizer.sharding = OptimizerSharding::state;
    const auto ranks = expect_same_as_one_rank(config, TextSource(config));
    for (int rank = 0; rank < dp; ++rank) {
      EXPECT_EQ(ranks[rank].weights.at("embedding.words.weight"),
                ranks[dp + rank].weights.at("embedding.words.weight"));
    }
  }
}

TEST(Parallel, ReplicatedWeightsStayBitEqualUnderSequenceParallelism) {
  TrainConfig config = small_gpt();
  config.mesh.tp = 2;
  config.execution.sequence_parallel = true;
  const auto ranks = expect_same_as_one_rank(config, TextSource(config));
  for (const char* name :
       {"layers.0.attention_norm.weight", "layers.1.mlp_norm.bias", "final_norm.weight",
        "layers.0.mlp.down.bias", "embedding.positions.weight"}) {
    EXPECT_EQ(ranks[0].weights.at(name), ranks[1].weights.at(name)) << name;
  }
}

TEST(Parallel, HardClippingGivesTheSameNormAndUpdate) {
  TrainConfig config = small_gpt();
  config.mesh.tp = 4;
  config.optimizer.clip_norm = 0.01;
  EXPECT_GT(expect_same_as_one_rank(config, TextSource(config))[0].steps[0].grad_norm, 0.1);
}

TEST(Parallel, ARankWithEveryTokenMaskedContributesZero) {
  TrainConfig config = small_gpt();
  config.schedule.global_batch = 2;
  const StepRecord alone = run(config, TextSource(config), 1)[0].steps[0];

  config.mesh.dp = 2;
  config.schedule.global_batch = 4;
  TextSource source(config);
  source.edit = [](int64_t number, Sample& sample) {
    if (number % 4 >= 2) sample.loss_mask.assign(sample.tokens.size(), 0);
  };
  const StepRecord both = expect_same_as_one_rank(config, source)[1].steps[0];
  EXPECT_NEAR(both.loss, alone.loss, 1e-6);
  EXPECT_NEAR(both.grad_norm, alone.grad_norm / 2, 1e-6);
}

TEST(Parallel, Fp8ScalesAreSharedSoTensorParallelismStaysClose) {
  TrainConfig config = small_llama();
  config.execution.fp8 = Fp8Config{.history_length = 4, .history_max = true};
  const auto expected = run(config, TextSource(config), 4)[0].steps;
  config.mesh.tp = 2;
  config.execution.sequence_parallel = true;
  const auto actual = run(config, TextSource(config), 4)[0].steps;
  for (size_t step = 0; step < 4; ++step)
    EXPECT_NEAR(actual[step].loss / expected[step].loss, 1, 2e-3);
}

TEST(Parallel, AnOverflowOnOneRankSkipsTheStepOnAll) {
  TrainConfig config = small_gpt();
  config.mesh = {.pp = 2, .dp = 2};
  config.optimizer.sharding = OptimizerSharding::state;
  config.execution.dtype = DType::f16;
  config.loss_scale = {.rule = LossScaleRule::megatron, .initial = 1024, .hysteresis = 1};
  config.per_token_loss = true;
  TextSource source(config);
  source.edit = [](int64_t number, Sample& sample) {
    if (number == 10) sample.loss_mask[0] = 1e9;
  };
  for (const RankResult& rank : run(config, source)) {
    EXPECT_EQ((std::vector{rank.steps[0].skipped, rank.steps[1].skipped, rank.steps[2].skipped}),
              (std::vector{false, true, false}));
    EXPECT_EQ(rank.steps[2].loss_scale, 512);
  }
}

TEST(Parallel, EachWayOfSavingMemorySavesIt) {
  TrainConfig base = small_gpt();
  base.model.layers = 8;
  base.model.hidden = 64;
  base.model.ffn_hidden = 256;
  base.model.head_size = 16;
  base.model.max_positions = base.schedule.seq_length = 128;
  base.schedule.global_batch = 4;
  const auto peak = [&](const std::function<void(TrainConfig&)>& change) {
    change(base);  // Each saving comes on top of those before it.
    int64_t largest = 0;
    for (const RankResult& rank : run(base, TextSource(base), 1)) {
      largest = std::max(largest, rank.peak_bytes);
    }
    return static_cast<double>(largest);
  };
  const std::vector<std::function<void(TrainConfig&)>> savings{
      [](TrainConfig& c) { c.optimizer.sharding = OptimizerSharding::state; },
      [](TrainConfig& c) { c.optimizer.sharding = OptimizerSharding::gradients; },
      [](TrainConfig& c) { c.mesh.tp = 2; },
      [](TrainConfig& c) { c.execution.sequence_parallel = true; },
      [](TrainConfig& c) { c.execution.recompute = {RecomputeMode::selective}; },
      [](TrainConfig& c) { c.execution.recompute = {RecomputeMode::block, 4}; },
      [](TrainConfig& c) { c.execution.recompute = {RecomputeMode::uniform, 1}; },
      [](TrainConfig& c) { c.mesh.pp = 2; }};
  double before = peak([](TrainConfig& c) { c.mesh.dp = 2; });
  for (size_t i = 0; i < savings.size(); ++i) {
    const double after = peak(savings[i]);
    EXPECT_LT(after, 0.98 * before) << "saving " << i;
    before = after;
  }
}

}  // namespace
}  // namespace bevatron::test
