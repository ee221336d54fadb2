// Towers and projectors: against Megatron's values, on every layout, and frozen.

#include <gtest/gtest.h>

#include <random>

#include "checkpoint/json_fields.h"
#include "checkpoint/safetensors.h"
#include "formats/megatron/vision.h"
#include "models/vision/presets.h"
#include "models/vision/row_map.h"
#include "models/vision/tensors.h"
#include "support/files.h"
#include "support/local_mesh.h"
#include "tensor/host.h"
#include "train/batches.h"

namespace bevatron::test {
namespace {

TowerConfig small_tower(TowerKind kind, int64_t heads, int64_t head_size) {
  TowerConfig tower = standard_tower(kind);
  tower.layers = 2;
  tower.hidden = heads * head_size;
  tower.ffn_hidden = 24;
  tower.heads = heads;
  tower.head_size = head_size;
  tower.tile_height = 4;
  tower.tile_width = 8;
  tower.patch = 2;
  return tower;
}

TrainConfig small_image_model(TowerKind kind) {
  TrainConfig config = small_llama();
  VisionConfig& vision = config.model.vision.emplace(VisionConfig{small_tower(kind, 5, 4)});
  vision.pixel_shuffle = vision.drop_class_token = kind == TowerKind::internvit;
  vision.projector = plain_projector(config.model);
  vision.projector.width = 12;
  config.model.max_positions = config.schedule.seq_length = 23;
  config.per_token_loss = true;
  return config;
}

/// Samples with no, one or two tiles, the last of which the sample's end may cut.
TextSource image_source(const TrainConfig& config) {
  TextSource source(config);
  source.edit = [vision = config.model.vision.value()](int64_t number, Sample& sample) {
    const auto length = static_cast<int32_t>(sample.tokens.size());
    const auto count = static_cast<int32_t>(vision.embeddings_per_tile());
    for (int32_t tile = 0; tile < number % 5 / 2; ++tile) {
      const Tensor patches =
          Tensor::on_host(DType::f32, {vision.tower.patches(), vision.tower.patch_values()});
      uint64_t place = 0;
      for (float& value : patches.values<float>()) {
        value = static_cast<float>(random_unit(RandomKey{}.with(2 * number + tile), place++) - 0.5);
      }
      const int32_t first = tile == 0 ? static_cast<int32_t>(number % 3) : 15;
      sample.tiles.push_back({patches, first, std::min(count, length - first)});
    }
  };
  return source;
}

std::vector<float> floats_of(const Tensor& tensor) {
  std::vector<float> values(tensor.count());
  copy_on_host(tensor, Tensor::borrow(std::span(values)).reshape(tensor.shape()));
  return values;
}

TEST(ImageGeneration, SharesOnlyTheSameImagesAndNeverCutsATile) {
  TrainConfig config = small_image_model(TowerKind::internvit);
  config.model.max_positions = 40;
  const TextSource source = image_source(config);
  std::vector<TokenRequest> requests;
  for (const int64_t images : {4, 19, 4, 0})
    requests.push_back(
        {.prompt = source.sample(4).tokens, .max_tokens = 3, .tiles = source.sample(images).tiles});
  Mesh lone;
  Rig whole(config, lone);
  const Tensor logits =
      whole.model.whole().logits(load_microbatches(source, {.first_sample = 4}).front());
  const std::vector<float> first = run_alone(whole, requests[0]).logits;
  EXPECT_LT(
      relative_error({first.begin(), first.begin() + 37}, floats_of(logits.slice_rows(22, 1))),
      1e-5);
  for (const int64_t pass_tokens : {1, 5, 512}) {
    Batcher batcher = batcher_of(whole, {.pass_tokens = pass_tokens});
    const std::vector<Generated> together = run_batch(batcher, requests);
    for (size_t i = 0; i < requests.size(); ++i)
      expect_same_bits(together[i], run_alone(whole, requests[i]));
    EXPECT_NE(together[1].logits, together[0].logits);
    EXPECT_EQ(together[2].cached_tokens, 22);
  }
  config.mesh.tp = 2;
  run_on_local_mesh(config.mesh, [&](Mesh& mesh) {
    Rig rig(config, mesh);
    if (mesh.tp->rank() > 0) return batcher_of(rig).follow();
    EXPECT_LT(relative_error(run_alone(rig, requests[0]).logits, first), 1e-5);
  });
}

struct Outcome {
  std::vector<StepRecord> steps;
  NamedValues weights;
};

std::vector<Outcome> run(const TrainConfig& config) {
  const TextSource source = image_source(config);
  std::vector<Outcome> ranks(config.mesh.world_size());
  run_on_local_mesh(config.mesh, [&](Mesh& mesh) {
    Rig rig(config, mesh);
    Outcome& outcome = ranks[mesh.world->rank()];
    for (int step = 0; step < 3; ++step) outcome.steps.push_back(rig.step(source));
    outcome.weights = rig.values(StateKind::master);
  });
  return ranks;
}

void expect_same_as_one_rank(const TrainConfig& config, double tolerance = 1e-4) {
  TrainConfig lone = config;
  lone.mesh = {};
  lone.execution = {.frozen = config.execution.frozen};
  const Outcome expected = run(lone).front();
  for (const Outcome& rank : run(config)) {
    for (size_t step = 0; step < expected.steps.size(); ++step) {
      EXPECT_NEAR(rank.steps[step].loss / expected.steps[step].loss, 1, tolerance);
      EXPECT_NEAR(rank.steps[step].grad_norm / expected.steps[step].grad_norm, 1, tolerance);
    }
    if (config.execution.dtype != DType::f32) continue;
    for (const auto& [name, values] : rank.weights) {
      EXPECT_TRUE(std::ranges::equal(values, expected.weights.at(name), [](float own, float all) {
        return own == 0 || std::abs(own - all) < 2e-4;  // A rank's values are 0 outside its shard.
      })) << name;
    }
  }
}

TEST(Vision, EveryTowerTrainsAlikeOnTensorPipelineAndDataRanks) {
  for (const TowerKind kind : {TowerKind::internvit, TowerKind::clip, TowerKind::siglip}) {
    SCOPED_TRACE(name_of(kind));
    TrainConfig config = small_image_model(kind);
    config.mesh = {2, 2, 2};
    expect_same_as_one_rank(config);
  }
}

TEST(Vision, ContextParallelRanksEncodeTheTilesThatTheyHold) {
  for (const int tp : {1, 2}) {
    TrainConfig config = small_image_model(tp == 1 ? TowerKind::internvit : TowerKind::clip);
    config.mesh = {.tp = tp, .cp = 3};
    config.execution.sequence_parallel = true;
    expect_same_as_one_rank(config);
  }
}

TEST(Vision, RandomLayoutsAndFreezesMatchOneRank) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    std::mt19937 random(seed);
    const auto pick = [&](int count) { return static_cast<int>(random() % count); };
    TrainConfig config = small_image_model(static_cast<TowerKind>(pick(3)));
    config.mesh = {1 + pick(2), 1 + pick(2), 1 + pick(2)};
    config.model.layers = 4;
    config.model.tied_output = pick(2) == 1;
    config.model.hidden_dropout = 0.1;
    config.model.vision->tower.feature_layer = pick(3);
    config.execution = {.sequence_parallel = pick(2) == 1,
                        .pipeline = {config.mesh.pp > 1 ? 1 + pick(2) : 1},
                        .recompute = {static_cast<RecomputeMode>(pick(4))},
                        .frozen = {pick(2) == 1, pick(2) == 1},
                        .recompute_tower = pick(2) == 1};
    config.optimizer.sharding = static_cast<OptimizerSharding>(pick(4));
    config.schedule.micro_batch = 1 + pick(2);
    SCOPED_TRACE(seed);
    expect_same_as_one_rank(config);
  }
}

TEST(Vision, TwentyFiveHeadsTrainOverEightRanks) {
  TrainConfig config = small_image_model(TowerKind::internvit);
  config.model.heads = config.model.kv_groups = 8;
  config.model.vision->tower = small_tower(TowerKind::internvit, 25, 2);
  config.model.vision->projector.width = 16;
  config.mesh.tp = 8;
  config.execution.sequence_parallel = true;
  expect_same_as_one_rank(config);
}

TEST(Vision, SixteenBitsFollowFp32) {
  for (const auto& [dtype, tolerance] : {std::pair(DType::bf16, 5e-2), {DType::f16, 1e-2}}) {
    TrainConfig config = small_image_model(TowerKind::internvit);
    config.mesh.tp = 2;
    config.execution.dtype = dtype;
    expect_same_as_one_rank(config, tolerance);
  }
}

TEST(Vision, TheModelDeclaresTheTensorsThatCheckpointsList) {
  for (const TowerKind kind : {TowerKind::internvit, TowerKind::clip, TowerKind::siglip}) {
    Mesh mesh;
    Rig rig(small_image_model(kind), mesh);
    std::map<std::string, Shape> declared;
    std::map<std::string, Shape> listed;
    for (const TensorPiece& piece : rig.learner.optimizer().held_pieces(StateKind::master)) {
      declared[piece.name] = piece.logical_shape;
    }
    for (const auto& [name, shape] : logical_tensors(rig.config.model)) listed[name] = shape;
    EXPECT_EQ(declared, listed) << name_of(kind);
  }
}

TEST(Vision, FrozenWeightsKeepTheirBitsAndTakeNoOtherMemory) {
  for (const FrozenParts frozen : {FrozenParts{true, false}, {false, true}, {true, true}}) {
    TrainConfig config = small_image_model(TowerKind::internvit);
    config.model.hidden = 64;  // So that the padding of buckets hardly counts.
    config.model.ffn_hidden = config.model.vision->tower.ffn_hidden = 512;
    config.model.vision->projector.width = 256;
    config.execution.frozen = frozen;
    Mesh mesh;
    Rig rig(config, mesh);
    const auto frozen_values = [&] {
      NamedValues values;
      for (const TensorPiece& piece : rig.model.params().frozen_pieces()) {
        values[piece.name] = floats_of(piece.values);
      }
      return values;
    };
    const NamedValues frozen_before = frozen_values();
    const NamedValues trained_before = rig.values(StateKind::master);
    for (int step = 0; step < 2; ++step) rig.step(image_source(config));

    EXPECT_EQ(frozen_values(), frozen_before);
    const NamedValues trained = rig.values(StateKind::master);
    for (const auto& [name, shape] : logical_tensors(config.model)) {
      EXPECT_EQ(frozen_before.contains(name), frozen.holds(name)) << name;
      EXPECT_EQ(trained.contains(name), !frozen.holds(name)) << name;
      if (!frozen.holds(name)) {
        EXPECT_NE(trained.at(name), trained_before.at(name)) << name;
      }
    }
    // Four bytes for a weight, and twelve more for its gradient and Adam's moments.
    const int64_t needed =
        4 * parameter_count(config.model) + 12 * trainable_parameter_count(config.model, frozen);
    EXPECT_NEAR(static_cast<double>(rig.backend.memory_use().in_use) / static_cast<double>(needed),
                1.02, 0.02);
  }
}

TEST(VisionReference, PixelShuffle) {
  SKIP_WITHOUT_SHARED();
  for (const JsonField& entry :
       JsonField::read(shared_path("reference/nvlm/pixel_shuffle.json"))["cases"].items()) {
    const auto grid = entry["grid"].as<int64_t>();
    const auto channels = entry["channels"].as<int64_t>();
    const VisionConfig vision{
        .tower = {.tile_height = grid, .tile_width = grid, .patch = 1, .class_token = false},
        .pixel_shuffle = true};
    std::vector<int64_t> actual;
    std::vector<int64_t> expected;
    for (const int32_t row : feature_rows(vision, 1).sources) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        actual.push_back(row * channels + channel);
      }
    }
    for (const JsonField& row : entry["out"].items()) {
      for (const JsonField& value : row.items()) expected.push_back(value.as<int64_t>());
    }
    EXPECT_EQ(actual, expected) << grid;
  }
}

/// Two images of 3 x 16 x 16 values, as patches of 4 x 4.
Tensor as_patches(const Tensor& images) {
  Tensor patches = Tensor::on_host(DType::f32, {32, 48});
  for (int64_t i = 0; i < images.count(); ++i) {
    const int64_t x = i % 16;
    const int64_t y = i / 16 % 16;
    set_element(patches, i / 768 * 16 + y / 4 * 4 + x / 4, i / 256 % 3 * 16 + y % 4 * 4 + x % 4,
                images.values<float>()[i]);
  }
  return patches;
}

/// The whole tensors of `model`'s tower, from a file that has Megatron's.
std::map<std::string, Tensor> read_tower(const SafetensorsReader& file, const ModelSpec& model) {
  std::map<std::string, Tensor> whole;
  for (const auto& [name, shape] : tower_tensors(model.vision.value().tower)) {
    whole[name] = Tensor::on_host(DType::f32, shape);
  }
  for (const auto& [tensor, duplicate] : megatron::vision_parameters(model, 1, 0, 25)) {
    const Tensor stored = file.read(tensor.name).reshape(tensor.shape);
    int64_t row = 0;
    for (const auto& [name, area] : tensor.segments) {
      if (name.empty()) continue;
      copy_on_host(stored.slice_rows(row, area.shape.rows),
                   whole.at(name).slice_rows(area.row, area.shape.rows));
      row += area.shape.rows;
    }
  }
  return whole;
}

TEST(VisionReference, InternVitOnOneRankAndOnEight) {
  SKIP_WITHOUT_SHARED();
  const SafetensorsReader file(shared_path("reference/nvlm/internvit_tiny.safetensors"));
  VisionConfig vision{small_tower(TowerKind::internvit, 25, 2), true, true};
  vision.tower.ffn_hidden = 40;
  vision.tower.tile_height = vision.tower.tile_width = 16;
  vision.tower.patch = 4;
  const auto weights = read_tower(file, {.vision = vision});

  for (const int tp : {1, 8}) {
    run_on_local_mesh({.tp = tp}, [&](Mesh& mesh) {
      cpu::CpuBackend backend(1);
      ParamStore params(backend, {.mesh = mesh.shape, .rank = mesh.world->rank()});
      const LayerContext context{backend, params, TensorParallel(backend, *mesh.tp, false)};
      const Tower tower(context, vision.tower, 0, false);
      params.allocate();
      for (const Param& param : params.params()) {
        for (const TensorPiece& piece : param.pieces(param.value())) {
          const Tensor& whole = weights.at(piece.name);
          copy_on_host(view_of(whole, {0, 0, whole.shape()}, area_of(piece)), piece.values);
        }
      }
      Tape tape(true);
      const Var input = tape.track(as_patches(file.read("input")));
      const Var output = tower(tape, input);
      output.grad.add(backend, file.read("output_grad"));
      tape.backward();

      const auto error = [](const Tensor& actual, const Tensor& expected) {
        return relative_error(floats_of(actual), floats_of(expected));
      };
      EXPECT_LT(error(output.value, file.read("output")), 1e-5);
      EXPECT_LT(error(feature_rows(vision, 2).apply(backend, output.value), file.read("shuffled")),
                1e-5);
      EXPECT_LT(error(input.grad.take(), as_patches(file.read("input_grad"))), 1e-5);
    });
  }
}

}  // namespace
}  // namespace bevatron::test
