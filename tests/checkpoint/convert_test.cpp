// tests/oracles checks the foreign formats against PyTorch and transformers. Here are the promises
// that do not depend on those: reading in pieces, the target folder, and the descriptions.

#include "formats/convert.h"

#include "checkpoint/examples.h"
#include "checkpoint/json_fields.h"
#include "formats/inspect.h"
#include "formats/open.h"

namespace bevatron::test {
namespace {

constexpr auto kHuggingFace = CheckpointFormat::hugging_face;
constexpr auto kMegatron = CheckpointFormat::megatron;

class Convert : public ::testing::Test {
 protected:
  std::unique_ptr<Checkpoint> saved(const CheckpointInfo& info) const {
    LoneSaver({sources.path()}).save(info);
    return open_best_checkpoint(sources.path(), {});
  }

  std::unique_ptr<Checkpoint> converted(const Checkpoint& source, ConvertOptions options) {
    options.allow_differences = true;  // The example's rotary scaling is not Megatron's.
    const Path target = parent / std::to_string(++targets);
    convert_checkpoint(source, target, options, log.log());
    return open_best_checkpoint(target, log.log());
  }

  TempFolder sources;
  TempFolder parent;
  RecordedLog log;
  int targets = 0;
};

/// The middle of each tensor, so that every piece crosses the borders of shards and groups.
std::vector<TensorPiece> middles_of(std::vector<TensorPiece> tensors) {
  for (TensorPiece& tensor : tensors) {
    const auto [rows, cols] = tensor.logical_shape;
    tensor = part_of(tensor, 1, cols / 4, {rows - 2, cols - cols / 2});
  }
  return tensors;
}

TEST_F(Convert, ForeignCheckpointsAreReadInAnyPieces) {
  for (ModelSpec model : {small_gpt2(), small_llama()}) {
    model.ffn_hidden = 2200;  // Wide enough that a piece's rows are read one by one.
    CheckpointInfo info = run_at(3, model);
    info.training->optimizer.reset();
    const auto source = saved(info);
    const std::vector<TensorPiece> tensors = known_state(info);
    for (const ConvertOptions& options : {ConvertOptions{kHuggingFace},
                                          {kHuggingFace, DType::bf16},
                                          {kMegatron, DType::f16, 2, 2}}) {
      const auto result = converted(*source, options);
      EXPECT_EQ(result->info().format, options.format);
      EXPECT_EQ(result->info().model, model);
      EXPECT_EQ(result->find("final_norm.weight")->dtype, options.dtype.value_or(DType::f32));
      EXPECT_TRUE(holds(*result, middles_of(tensors)));
    }
  }
}

TEST_F(Convert, MegatronCarriesTheTrainingState) {
  const CheckpointInfo info = run_at(7);
  const auto result = converted(*converted(*saved(info), {kMegatron, DType::bf16, 2, 2}), {});
  EXPECT_TRUE(holds(*result, known_state(info)));
  const TrainingState& state = result->info().training.value();
  EXPECT_EQ(state.progress.tokens, 896);
  EXPECT_EQ(state.seed, info.training->seed);
  EXPECT_EQ(state.order->dp_size, 4);
  EXPECT_EQ(state.optimizer->schedule, info.training->optimizer->schedule);
  EXPECT_EQ(state.optimizer->loss_scale->scale, 0x1p32);
  EXPECT_EQ(std::ranges::count(log.warnings, '\n'), 1) << log.warnings;  // Of that scaling.
}

TEST_F(Convert, RefusesAnOptimizerThatCannotBeCarried) {
  CheckpointInfo info = run_at(7);
  info.training->optimizer->schedule.decay_tokens = 1000;
  const auto source = saved(info);
  EXPECT_TRUE(
      mentions(error_of([&] { converted(*source, {kMegatron}); }), {"tokens", "--no-save-optim"}));
  for (const CheckpointFormat format : {kMegatron, CheckpointFormat::native}) {
    const auto result = converted(*source, {.format = format, .optimizer = false});
    EXPECT_FALSE(result->info().training.value().optimizer);
    EXPECT_FALSE(result->find("adam_mean.output.weight"));
  }
}

TEST_F(Convert, FillsAnEmptyFolderButNeverOverwrites) {
  const auto source = saved(run_at(1));
  convert_checkpoint(*source, parent.path(), {kHuggingFace}, {});
  EXPECT_EQ(listing(parent.path()), "config.json model.safetensors");
  for (const Path& target : {parent.path(), parent / "config.json", sources.path()}) {
    EXPECT_TRUE(mentions(error_of([&] { convert_checkpoint(*source, target, {}, {}); }),
                         {target.string(), "already exists"}));
  }
  EXPECT_EQ(listing(parent.path()), "config.json model.safetensors");
}

TEST_F(Convert, AFailureHalfwayLeavesNothing) {
  const ConvertOptions options{.format = kMegatron, .allow_differences = true};
  const auto source = saved(run_at(1));
  flip_byte(sources / "iter_0000001/rank_00000.safetensors", -1);
  for (const Path& target : {parent / "new", parent.path()}) {
    EXPECT_TRUE(mentions(damage_of([&] { convert_checkpoint(*source, target, options, {}); }),
                         {"adam_variance.output.weight"}));
    EXPECT_EQ(listing(parent.path()), "");
  }
}

TEST_F(Convert, RefusesOptionsThatDoNotSuit) {
  const auto source = saved(run_at(1));
  EXPECT_THROW(converted(*source, {.dtype = DType::bf16}), UsageError);
  EXPECT_THROW(converted(*source, {kHuggingFace, DType::e4m3}), UsageError);
  EXPECT_THROW(converted(*source, {.format = kHuggingFace, .tp = 2}), UsageError);
  EXPECT_THROW(converted(*source, {.format = kMegatron, .pp = 0}), UsageError);
  EXPECT_TRUE(mentions(error_of([&] { converted(*source, {.tokenizer = TokenizerSpec{}}); }),
                       {"257 ids", "only 21"}));
}

TEST_F(Convert, AMissingTensorIsNamedRatherThanWrittenAsZeros) {
  std::vector<TensorPiece> tensors = known_state(run_at(1));
  std::erase_if(tensors, [](const TensorPiece& piece) { return piece.name == "output.weight"; });
  LoneSaver({sources.path()}).saver.save(run_at(1), tensors);
  const auto source = open_best_checkpoint(sources.path(), {});
  EXPECT_TRUE(mentions(error_of([&] { converted(*source, {kHuggingFace}); }), {"output.weight"}));
  EXPECT_TRUE(mentions(error_of([&] { verify_checkpoint(*source); }), {"output.weight"}));
}

using Inspect = Convert;

TEST_F(Inspect, DescribesAndVerifies) {
  const auto checkpoint = saved(run_at(7));
  verify_checkpoint(*checkpoint);
  EXPECT_TRUE(mentions(describe_checkpoint(*checkpoint),
                       {"iter_0000007 (native)", "1,336", "2 layers", "RMSNorm", "base 500000",
                        "iteration 7, 56 samples", "Adam after 6 steps"}));
  const JsonField json = JsonField::parse(describe_checkpoint_as_json(*checkpoint), "output");
  EXPECT_EQ(json["parameters"].as<int>(), 1336);
  EXPECT_EQ(json["bytes"].as<int>(), 1336 * 3 * 4);
  EXPECT_EQ(json["tensors"].items().size(), 63);
  EXPECT_EQ(json["training"]["optimizer"]["schedule"]["max_lr"].as<double>(), 0.1 + 0.2);

  flip_byte(sources / "iter_0000007/rank_00000.safetensors", -1);
  EXPECT_TRUE(mentions(damage_of([&] { verify_checkpoint(*checkpoint); }), {"rank_00000"}));
}

}  // namespace
}  // namespace bevatron::test
