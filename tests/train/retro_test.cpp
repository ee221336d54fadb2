#include <gtest/gtest.h>

#include <algorithm>

#include "checkpoint/safetensors.h"
#include "support/files.h"
#include "support/local_mesh.h"
#include "tensor/host.h"
#include "train/batches.h"
#include "train/retro_rig.h"

namespace bevatron::test {
namespace {

TEST(Retro, DeclaresTheTensorsThatCheckpointsName) {
  for (const int64_t layers : {5, 6, 15, 16}) {
    TrainConfig config = small_retro();
    config.model.layers = layers;
    Mesh mesh;
    const NamedValues values = Rig(config, mesh).values(StateKind::master);
    const std::vector<LogicalTensor> tensors = logical_tensors(config.model);
    EXPECT_EQ(values.size(), tensors.size());
    for (const auto& [name, shape] : tensors) EXPECT_EQ(values.at(name).size(), shape.count());
    EXPECT_EQ(values.contains("layers.5.cross_attention.key.weight"), layers == 6 || layers == 15);
    EXPECT_EQ(values.contains("layers.14.cross_attention.key.weight"), layers >= 15);
  }
}

// tests/fixtures/decoders/make_retro.py writes the expected values.
TEST(Retro, LossAndEveryGradientMatchPyTorch) {
  TrainConfig config = small_retro();
  ModelSpec& model = config.model;
  model.hidden = 8;
  model.ffn_hidden = 6;
  model.kv_groups = model.head_size = 2;
  model.retro->neighbours = 3;
  config.schedule.global_batch = 2;
  Mesh mesh;
  Rig rig(config, mesh);

  const SafetensorsReader fixture(source_path("tests/fixtures/decoders/retro.safetensors"));
  std::vector<TensorPiece> pieces = rig.learner.optimizer().held_pieces(StateKind::master);
  std::ranges::sort(pieces, {}, &TensorPiece::name);
  const Tensor weights = fixture.read("weights");
  int64_t at = 0;
  for (const TensorPiece& piece : pieces) {
    copy_on_host(weights.slice_rows(at, piece.values.count()).reshape(piece.values.shape()),
                 piece.values);
    at += piece.values.count();
  }
  ASSERT_EQ(at, weights.count());
  const auto row = [&](const char* name, int64_t number) {
    const Tensor rows = fixture.read(name);
    return std::vector(rows.data<int32_t>(number), rows.data<int32_t>(number) + rows.cols());
  };
  TextSource source({row("text", 0), row("text", 1)});
  source.edit = [&](int64_t number, Sample& sample) {
    sample.neighbours.tokens = row("neighbours", number);
  };

  EXPECT_NEAR(rig.step(source).loss, element(fixture.read("loss"), 0), 1e-5);
  const Tensor gradients = fixture.read("gradients");
  at = 0;
  for (const auto& [name, actual] : rig.values(StateKind::gradient)) {
    const auto expected = values_of(gradients.slice_rows(at, std::ssize(actual)));
    at += std::ssize(actual);
    if (name.ends_with("key.bias")) continue;  // The softmax ignores it.
    EXPECT_LT(relative_error(actual, expected), 1e-4) << name;
  }
}

class RetroCausality : public ::testing::TestWithParam<int64_t> {
 protected:
  static constexpr int64_t kChunk = 4;

  static TrainConfig make_config() {
    TrainConfig config = small_retro();
    config.model.retro->chunk_length = kChunk;
    config.model.max_positions = config.schedule.seq_length = GetParam();
    return config;
  }

  /// The tokens of two samples whose logits `change` moves by as much as a bit.
  std::vector<int64_t> moved_by(const std::function<void(Microbatch&)>& change) {
    Microbatch batch = microbatch_of(retro_source(rig.config), 0, 2);
    const Tensor before = rig.model.whole().logits(batch);
    change(batch);
    const Tensor after = rig.model.whole().logits(batch);
    std::vector<int64_t> moved;
    for (int64_t row = 0; row < before.rows(); ++row) {
      if (values_of(before.slice_rows(row, 1)) != values_of(after.slice_rows(row, 1))) {
        moved.push_back(row);
      }
    }
    return moved;
  }

  static std::vector<int64_t> rest_of_first_sample(int64_t from) {
    std::vector<int64_t> rows;
    for (int64_t row = from; row < GetParam(); ++row) rows.push_back(row);
    return rows;
  }

  Mesh mesh;
  Rig rig{make_config(), mesh};
};

TEST_P(RetroCausality, ATokenMovesNoEarlierLogit) {
  for (int64_t t = 0; t < GetParam(); ++t) {
    const auto change = [&](Microbatch& batch) { batch.tokens[t] = (batch.tokens[t] + 1) % 37; };
    EXPECT_EQ(moved_by(change), rest_of_first_sample(t));
  }
}

TEST_P(RetroCausality, NeighboursFirstReachTheLastTokenOfTheirChunk) {
  const int64_t per_chunk = rig.config.model.retro->tokens_per_chunk();
  for (int64_t chunk = 0; chunk * kChunk < GetParam(); ++chunk) {
    const auto change = [&](Microbatch& batch) {
      int32_t& id = batch.neighbours[0].tokens[(chunk + 1) * per_chunk - 1];
      id = (id + 1) % 37;
    };
    EXPECT_EQ(moved_by(change), rest_of_first_sample((GetParam() - 1) % kChunk + chunk * kChunk));
  }
}

TEST_P(RetroCausality, ACutSampleKeepsItsChunks) {
  const TextSource source = retro_source(rig.config);
  DecoderStage& stage = rig.model.whole();
  const Tensor whole = stage.logits(microbatch_of(source, 0, 1));
  for (int64_t length = 1; length < GetParam(); ++length) {
    const Tensor cut = stage.logits(load_microbatches(source, {.max_length = length})[0]);
    EXPECT_LT(relative_error(values_of(cut), values_of(whole.slice_rows(0, length))), 1e-5);
  }
}

INSTANTIATE_TEST_SUITE_P(Lengths, RetroCausality, ::testing::Values(16, 14, 13));

TEST(Retro, AtGateZeroItIsItsDecoderAndOnlyDecaysTheRest) {
  TrainConfig config = small_retro();
  config.model.retro->attention_gate = 0;
  config.model.hidden_dropout = 0.1;
  TrainConfig plain = config;
  plain.model.retro.reset();
  Mesh mesh;
  Rig retro(config, mesh);
  Rig gpt(plain, mesh);
  const NamedValues initial = retro.values(StateKind::master);
  const TextSource without_neighbours(config);
  EXPECT_EQ(retro.step(without_neighbours).loss, gpt.step(without_neighbours).loss);

  const NamedValues decoder = gpt.values(StateKind::master);
  for (const auto& [name, values] : retro.values(StateKind::master)) {
    ASSERT_EQ(is_retro_tensor(name), !decoder.contains(name)) << name;
    std::vector<float> expected = is_retro_tensor(name) ? initial.at(name) : decoder.at(name);
    if (is_retro_tensor(name) && !name.ends_with("norm.weight")) {
      for (float& value : expected) value *= 1 - 1e-2F * 0.1F;
    }
    EXPECT_LT(relative_error(values, expected), 1e-6) << name;
  }
  EXPECT_EQ(flops_per_sample(config.model, 11), flops_per_sample(plain.model, 11));
}

/// Loss and gradient norm of three steps, on the first rank.
std::vector<float> history(const TrainConfig& config) {
  std::vector<float> numbers;
  const TextSource source = retro_source(config);
  run_on_local_mesh(config.mesh, [&](Mesh& mesh) {
    Rig rig(config, mesh);
    for (int step = 0; step < 3; ++step) {
      const StepRecord record = rig.step(source);
      if (mesh.world->rank() > 0) continue;
      numbers.push_back(static_cast<float>(record.loss));
      numbers.push_back(static_cast<float>(record.grad_norm));
    }
  });
  return numbers;
}

TrainConfig with_dropout(TrainConfig config) {
  ModelSpec& model = config.model;
  model.hidden_dropout = model.attention_dropout = 0.1;
  model.retro->encoder_hidden_dropout = model.retro->encoder_attention_dropout = 0.2;
  return config;
}

TEST(Retro, TensorAndDataParallelismMatchOneRank) {
  for (const TrainConfig& base : {small_gpt(), small_llama()}) {
    TrainConfig config = with_dropout(small_retro(base));
    config.model.init_std = 0.1;  // Nine layers of wider weights magnify rounding a hundredfold.
    const std::vector<float> expected = history(config);
    config.mesh = {.tp = 2, .dp = 2};
    config.schedule.micro_batch = 1;
    for (const auto sharding : {OptimizerSharding::none, OptimizerSharding::state,
                                OptimizerSharding::gradients, OptimizerSharding::weights}) {
      config.optimizer.sharding = sharding;
      EXPECT_LT(relative_error(history(config), expected), 1e-5);
    }
  }
}

TEST(Retro, RecomputationChangesNoBit) {
  TrainConfig config = with_dropout(small_retro());
  const std::vector<float> expected = history(config);
  for (const Recompute recompute : {Recompute{RecomputeMode::selective},
                                    {RecomputeMode::uniform, 1},
                                    {RecomputeMode::uniform, 4},
                                    {RecomputeMode::uniform, 9},
                                    {RecomputeMode::block, 6}}) {
    config.execution.recompute = recompute;
    EXPECT_EQ(history(config), expected) << recompute.layers;
  }
}

TEST(Retro, NarrowTypesFollowFp32) {
  TrainConfig config = small_retro();
  const std::vector<float> expected = history(config);
  for (const auto& [dtype, tolerance] : {std::pair{DType::bf16, 2e-2}, {DType::f16, 3e-3}}) {
    config.execution.dtype = dtype;
    EXPECT_LT(relative_error(history(config), expected), tolerance) << name_of(dtype);
  }
}

TEST(Retro, EachDropoutRateTakesEffect) {
  const std::vector<float> plain = history(small_retro());
  for (const auto rate :
       {&RetroConfig::encoder_hidden_dropout, &RetroConfig::encoder_attention_dropout}) {
    TrainConfig config = small_retro();
    (*config.model.retro).*rate = 0.5;
    EXPECT_NE(history(config)[0], plain[0]);
  }
}

TEST(Retro, GenerationSeesWhatOnePassOverItsTextSees) {
  TrainConfig config = small_retro();
  config.model.max_positions = 20;
  const RetroConfig& retro = *config.model.retro;
  Mesh mesh;
  Rig rig(config, mesh);
  for (const int32_t prompt_length : {1, 3, 8}) {
    std::vector<int32_t> text(prompt_length, 5);
    std::vector<int32_t> queries;
    Neighbours found{.uncut_length = prompt_length + 12};
    RetroReading reading(retro, [&](std::span<const int32_t> chunk) {
      std::vector<int32_t> ids(retro.tokens_per_chunk());
      for (int32_t& id : ids) {
        found.tokens.push_back(id = random_bits({}, found.tokens.size()) % 37);
      }
      queries.insert(queries.end(), chunk.begin(), chunk.end());
      return ids;
    });
    Batcher batcher = batcher_of(rig, {.pass_tokens = 2});
    const Generated result =
        run_batch(batcher, {{.prompt = text, .max_tokens = 11, .reading = &reading}}).front();
    text.insert(text.end(), result.ids.begin(), result.ids.end());

    EXPECT_EQ(queries, std::vector(text.begin(), text.begin() + prompt_length + 9));
    TextSource source({text});
    source.edit = [&](int64_t /*number*/, Sample& sample) { sample.neighbours = found; };
    const Tensor expected = rig.model.whole().logits(microbatch_of(source, 0, 1));
    EXPECT_LT(relative_error(result.logits, values_of(expected.slice_rows(prompt_length - 1, 11))),
              1e-5);
  }
}

}  // namespace
}  // namespace bevatron::test
