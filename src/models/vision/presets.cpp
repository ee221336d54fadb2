#include "models/vision/presets.h"

#include <algorithm>
#include <array>

namespace bevatron {
namespace {

// In the order of TowerKind.
constexpr std::array kNames{"internvit", "clip", "siglip"};
constexpr std::array kTowers{
    TowerConfig{.kind = TowerKind::internvit,
                .layers = 45,
                .hidden = 3200,
                .ffn_hidden = 12800,
                .heads = 25,
                .head_size = 128,
                .norm = {NormKind::rms, 1e-6},
                .qkv_bias = false,
                .qk_norm = true,
                .layer_scale = true},
    TowerConfig{.kind = TowerKind::clip,
                .layers = 24,
                .hidden = 1024,
                .ffn_hidden = 4096,
                .heads = 16,
                .head_size = 64,
                .norm = {NormKind::layer, 1e-5},
                .activation = Activation::quick_gelu,
                .patch_bias = false,
                .input_norm = true},
    TowerConfig{.kind = TowerKind::siglip,
                .layers = 27,
                .hidden = 1152,
                .ffn_hidden = 4304,
                .heads = 16,
                .head_size = 72,
                .norm = {NormKind::layer, 1e-6},
                .activation = Activation::gelu_tanh,
                .class_token = false,
                .final_norm = true},
};

constexpr std::array kMeans{PerChannel{0.485, 0.456, 0.406},
                            PerChannel{0.48145466, 0.4578275, 0.40821073},
                            PerChannel{0.5, 0.5, 0.5}};
constexpr std::array kDeviations{PerChannel{0.229, 0.224, 0.225},
                                 PerChannel{0.26862954, 0.26130258, 0.27577711},
                                 PerChannel{0.5, 0.5, 0.5}};

using enum LanguageModelType::ProjectorNorm;
constexpr auto kLanguageModels = std::to_array<LanguageModelType>({
    {"qwen2.0_72B", 29568, true, 0, layer},
    {"qwen2.5_7B", 18944, true, 3584, as_decoder},
    {"yi-34b", 20480, false, 0, layer},
    {"mistral_7b", 14336, false, 0, none},
    {"llama3_8b", 14336, false, 0, as_decoder},
    {"llama3.1_8b", 14336, false, 4096, layer, true},
    {"llama3.2_1b", 8192, false, 2048, layer},
});

}  // namespace

TowerConfig standard_tower(TowerKind kind) { return kTowers.at(static_cast<size_t>(kind)); }

std::string_view name_of(TowerKind kind) { return kNames.at(static_cast<size_t>(kind)); }

ImageFormat standard_image_format(const VisionConfig& vision) {
  const TowerConfig& tower = vision.tower;
  ImageFormat format{.tiling = {tower.tile_height, tower.tile_width},
                     .patch = tower.patch,
                     .embeddings_per_tile = vision.embeddings_per_tile()};
  normalize_as_usual(tower.kind, format);
  return format;
}

void normalize_as_usual(TowerKind kind, ImageFormat& format) {
  format.mean = kMeans.at(static_cast<size_t>(kind));
  format.deviation = kDeviations.at(static_cast<size_t>(kind));
}

void LanguageModelType::apply_to(ModelSpec& decoder) const {
  decoder.ffn_hidden = ffn_hidden;
  decoder.activation = Activation::swiglu;
  decoder.linear_bias = false;
  decoder.qkv_bias |= qkv_bias;
  decoder.norm.zero_centered = false;
}

ProjectorConfig LanguageModelType::projector(const ModelSpec& decoder) const {
  ProjectorConfig config{.width = projector_width > 0 ? projector_width : decoder.ffn_hidden,
                         .bias = projector_bias};
  if (projector_norm == none) return config;
  config.norm = {projector_norm == layer ? NormKind::layer : decoder.norm.kind,
                 projector_bias ? kTorchNormEpsilon : decoder.norm.epsilon};
  return config;
}

const LanguageModelType& language_model_type(std::string_view name) {
  const auto* type = std::ranges::find(kLanguageModels, name, &LanguageModelType::name);
  require(type != kLanguageModels.end(), "no such language model type");
  return *type;
}

ProjectorConfig plain_projector(const ModelSpec& model) {
  ProjectorConfig config{.width = model.hidden, .bias = true};
  if (model.vision.value().pixel_shuffle) config.norm = {NormKind::layer, kTorchNormEpsilon};
  return config;
}

}  // namespace bevatron
