#include <gtest/gtest.h>

#include "config/command_lines.h"
#include "config/model_settings.h"
#include "models/vision/tensors.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kSmallTower =
    "--vision-model-type internvit --vision-num-layers 1 --vision-hidden-size 12 "
    "--vision-num-attention-heads 3 --img-h 8 --img-w 8 --patch-dim 4 --decoder-seq-length 16 ";

ModelSpec model_of(std::string_view line, int64_t vocab_size = 257) {
  const Flags flags = flags_of(line);
  Findings findings(flags);
  const ModelSpec model = read_model(flags, nullptr, vocab_size, 16, findings);
  findings.finish({});
  return model;
}

ModelSpec small_decoder_with(std::string_view more) {
  return model_of(
      fmt::format("--num-layers 1 --hidden-size 64 --num-attention-heads 2 --normalization RMSNorm "
                  "--norm-epsilon 1e-7 {}",
                  more));
}

int64_t count_of(const std::vector<LogicalTensor>& tensors) {
  int64_t count = 0;
  for (const LogicalTensor& tensor : tensors) count += tensor.shape.count();
  return count;
}

TEST(VisionFlags, NvlmHasItsPublishedSize) {
  const ModelSpec model = model_of(
      "--num-layers 80 --hidden-size 8192 --ffn-hidden-size 29568 --num-attention-heads 64 "
      "--group-query-attention --num-query-groups 8 --normalization RMSNorm --norm-epsilon 1e-06 "
      "--disable-bias-linear --add-qkv-bias --swiglu --untie-embeddings-and-output-weights "
      "--position-embedding-type rope --patch-dim 14 --img-h 448 --img-w 448 --pixel-shuffle "
      "--language-model-type qwen2.0_72B --vision-model-type internvit "
      "--disable-vision-class-token",
      151646);
  EXPECT_EQ(parameter_count(model), 78'856'568'192);
  EXPECT_EQ(trainable_parameter_count(model, {.tower = true}), 78'856'568'192 - 5'536'496'000);
  EXPECT_EQ(trainable_parameter_count(model, {true, true}), 620'717'056);
  EXPECT_EQ(model.vision.value().embeddings_per_tile(), 256);
}

// transformers counts these for CLIP ViT-L/14 at 336 pixels and SigLIP-400M at 378, without the
// parts that serve only their pooled outputs.
TEST(VisionFlags, ClipAndSiglipHaveTheirUsualSizes) {
  const auto tower = [](std::string_view flags) {
    return small_decoder_with(fmt::format("--patch-dim 14 {}", flags)).vision.value().tower;
  };
  const TowerConfig clip = tower("--vision-model-type clip --img-h 336 --img-w 336");
  EXPECT_EQ(count_of(tower_tensors(clip)), 303'505'408);
  EXPECT_EQ(clip.norm.epsilon, 1e-7);
  EXPECT_EQ(count_of(tower_tensors(tower("--vision-model-type siglip --img-h 378 --img-w 378"))),
            412'987'248);
}

TEST(VisionFlags, EachLanguageModelTypeSetsTheMlpAndTheProjector) {
  const NormOptions layer{NormKind::layer, 1e-7};
  const NormOptions rms{NormKind::rms, 1e-7};
  const std::vector<std::tuple<std::string, int64_t, ProjectorConfig>> types{
      {"qwen2.0_72B", 29568, {29568, layer}},
      {"qwen2.5_7B", 18944, {3584, rms}},
      {"yi-34b", 20480, {20480, layer}},
      {"mistral_7b", 14336, {14336}},
      {"llama3_8b", 14336, {14336, rms}},
      {"llama3.1_8b", 14336, {.width = 4096, .norm = {{NormKind::layer, 1e-5}}, .bias = true}},
      {"llama3.2_1b", 8192, {2048, layer}}};
  for (const auto& [name, ffn_hidden, projector] : types) {
    const ModelSpec model = small_decoder_with("--ffn-hidden-size 8 --language-model-type " + name);
    EXPECT_EQ(model.ffn_hidden, ffn_hidden) << name;
    EXPECT_EQ(model.activation, Activation::swiglu) << name;
    EXPECT_FALSE(model.linear_bias) << name;
    EXPECT_EQ(model.qkv_bias, name.starts_with("qwen")) << name;
    EXPECT_TRUE(model.vision.value().projector == projector) << name;
  }
}

TEST(VisionFlags, SizesAfterTheTypeBeatIt) {
  const std::string shrunk =
      "--ffn-hidden-size 29568 --language-model-type qwen2.0_72B --ffn-hidden-size=96";
  EXPECT_EQ(small_decoder_with(shrunk).ffn_hidden, 96);
  EXPECT_EQ(small_decoder_with(shrunk).vision.value().projector.width, 96);
  EXPECT_EQ(
      small_decoder_with(shrunk + " --projector-hidden-size 5").vision.value().projector.width, 5);
}

TEST(VisionFlags, ImpossibleModelsAreRefused) {
  const auto refusal = [](std::string_view more, int ranks = 1) {
    return refusal_of(
        fmt::format("{} --tensor-model-parallel-size {} {}", kSmallTower, ranks, more), ranks);
  };
  EXPECT_TRUE(mentions(refusal("--img-h 10"), {"--img-h 10", "--patch-dim 4"}));
  EXPECT_TRUE(mentions(refusal("--pixel-shuffle"), {"--disable-vision-class-token"}));
  EXPECT_TRUE(mentions(refusal("--pixel-shuffle --img-w 12"), {"--pixel-shuffle", "2 x 3"}));
  EXPECT_TRUE(mentions(refusal("--vision-model-type siglip --disable-vision-class-token"),
                       {"siglip has no class token"}));
  EXPECT_TRUE(mentions(refusal("--retro-add-retriever"), {"a retriever and a vision tower"}));
  EXPECT_TRUE(mentions(refusal("--vision-hidden-size 13"), {"--vision-kv-channels"}));
  EXPECT_TRUE(mentions(refusal("--vision-feature-layer 2"), {"--vision-feature-layer 2"}));
  EXPECT_TRUE(mentions(refusal("--projector-hidden-size 6", 4),
                       {"--vision-num-attention-heads 3", "--projector-hidden-size 6"}));
  EXPECT_TRUE(mentions(refusal_of("--freeze-LM --pixel-shuffle"),
                       {"--freeze-LM is for image models", "--pixel-shuffle is for"}));
}

TEST(VisionFlags, ACheckpointSuppliesTheModelAndRefusesAnother) {
  const TempFolder folder;
  const TrainConfig run = small_run(kSmallTower);
  EXPECT_TRUE(run.per_token_loss);
  save_run(run, folder / "images", 1);
  const std::string load = "--decoder-seq-length 16 --load " + (folder / "images").string();
  EXPECT_TRUE(small_run(load).model == run.model);
  EXPECT_TRUE(mentions(refusal_of(load + " --vision-model-type clip --img-h 16"),
                       {"asks for clip", "has internvit", "--img-h asks for 16"}));

  save_run(small_run(""), folder / "text", 1);
  EXPECT_TRUE(
      mentions(refusal_of(fmt::format("{} --allow-missing-vision-projection-checkpoint --load {}",
                                      kSmallTower, (folder / "text").string())),
               {"no vision tower", "--vision-tower", "--allow-missing-vision"}));
}

}  // namespace
}  // namespace bevatron::test
