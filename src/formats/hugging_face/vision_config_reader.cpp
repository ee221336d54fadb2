#include <algorithm>

#include "base/error.h"
#include "checkpoint/settings.h"
#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/vision.h"
#include "models/vision/presets.h"

// Where a member is absent, the fallbacks are those of the model's own configuration class.

namespace bevatron::hugging_face {
namespace {

Activation read_activation(const JsonField& config, std::string_view key, Activation fallback) {
  const auto field = config.find(key);
  if (!field) return fallback;
  const auto name = field->as<std::string>();
  if (name == "gelu") return Activation::gelu_erf;
  if (name == "quick_gelu") return Activation::quick_gelu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::gelu_tanh;
  field->refuse("only gelu, quick_gelu and gelu_pytorch_tanh are supported");
}

/// A size in pixels, given once or as [height, width].
Shape read_extent(const JsonField& config, std::string_view key, int64_t fallback) {
  const auto field = config.find(key);
  if (!field) return {fallback, fallback};
  const std::vector<JsonField> sides =
      field->is_list() ? field->items() : std::vector{*field, *field};
  if (sides.size() != 2) field->refuse("it must be a number, or [height, width]");
  return {sides[0].integer_in(1, 1 << 13), sides[1].integer_in(1, 1 << 13)};
}

struct DefaultSizes {
  int64_t layers, hidden, heads, tile, patch;
};

TowerConfig read_sizes(const JsonField& config, TowerKind kind, const DefaultSizes& defaults) {
  TowerConfig tower = standard_tower(kind);
  tower.layers = size(config, "num_hidden_layers", defaults.layers);
  tower.hidden = size(config, "hidden_size", defaults.hidden);
  tower.ffn_hidden = size(config, "intermediate_size", 4 * defaults.hidden);
  tower.heads = size(config, "num_attention_heads", defaults.heads);
  tower.head_size = tower.hidden / tower.heads;
  const Shape tile = read_extent(config, "image_size", defaults.tile);
  const Shape patch = read_extent(config, "patch_size", defaults.patch);
  if (patch.rows != patch.cols) config["patch_size"].refuse("patches must be square");
  if (size(config, "num_channels", 3) != 3) config["num_channels"].refuse("only 3 is supported");
  tower.tile_height = tile.rows;
  tower.tile_width = tile.cols;
  tower.patch = patch.rows;
  tower.norm.epsilon = positive(config, "layer_norm_eps", tower.norm.epsilon);
  tower.activation = read_activation(config, "hidden_act", tower.activation);
  return tower;
}

NormKind read_norm_kind(const JsonField& config, const std::string& fallback) {
  const auto name = config.get("norm_type", fallback);
  if (name != "rms_norm" && name != "layer_norm") {
    config["norm_type"].refuse("only rms_norm and layer_norm are supported");
  }
  return name == "rms_norm" ? NormKind::rms : NormKind::layer;
}

TowerConfig read_original_internvit(const JsonField& config) {
  TowerConfig tower = read_sizes(config, TowerKind::internvit, {48, 3200, 25, 224, 14});
  tower.norm.kind = read_norm_kind(config, "rms_norm");
  tower.qkv_bias = config.get("qkv_bias", false);
  tower.qk_norm = config.get("qk_normalization", true);
  return tower;
}

TowerConfig read_internvit(const JsonField& config) {
  expect_flag(config, "use_absolute_position_embeddings", true);
  expect_flag(config, "use_mask_token", false);
  expect_flag(config, "use_mean_pooling", true);
  TowerConfig tower = read_sizes(config, TowerKind::internvit, {24, 1024, 16, 448, 14});
  tower.norm.kind = read_norm_kind(config, "layer_norm");
  tower.qkv_bias = config.get("attention_bias", false);
  tower.qk_norm = config.get("use_qk_norm", false);
  if (tower.qk_norm && tower.norm.epsilon != kInternVlQueryKeyEpsilon) {
    config["layer_norm_eps"].refuse("with use_qk_norm only 1e-6 is supported");
  }
  return tower;
}

TowerConfig read_clip_or_siglip(const JsonField& config, std::string_view type) {
  if (type == "clip_vision_model")
    return read_sizes(config, TowerKind::clip, {12, 768, 12, 224, 32});
  if (type != "siglip_vision_model") {
    config["model_type"].refuse("only clip_vision_model and siglip_vision_model are supported");
  }
  return read_sizes(config, TowerKind::siglip, {12, 768, 12, 224, 16});
}

/// How many layers run. The member counts as Python indexes the tower's input and outputs.
int64_t read_feature_layer(const JsonField& config, std::string_view key, int64_t fallback,
                           int64_t layers) {
  const auto field = config.find(key);
  if (field && field->is_list()) field->refuse("features of several layers are not supported");
  const int64_t index = field ? field->integer_in(-layers, layers) : fallback;
  const int64_t count = index < 0 ? layers + 1 + index : index;
  if (count < 1) config.refuse(fmt::format("its {} must come after the first layer", key));
  return count;
}

bool drops_first_token(const JsonField& config) {
  const auto strategy = config.get<std::string>("vision_feature_select_strategy", "default");
  if (strategy != "default" && strategy != "full") {
    config["vision_feature_select_strategy"].refuse("only default and full are supported");
  }
  return strategy == "default";
}

VisionConfig read_llava(const JsonField& config, const ModelSpec& decoder) {
  const JsonField fields = config["vision_config"];
  VisionConfig vision{.tower = read_clip_or_siglip(
                          fields, fields.get<std::string>("model_type", "clip_vision_model")),
                      .drop_class_token = drops_first_token(config),
                      .projector = {.width = decoder.hidden,
                                    .activation = read_activation(config, "projector_hidden_act",
                                                                  Activation::gelu_erf),
                                    .bias = config.get("multimodal_projector_bias", true)}};
  TowerConfig& tower = vision.tower;
  tower.final_norm = true;
  tower.feature_layer = read_feature_layer(config, "vision_feature_layer", -2, tower.layers);
  if (vision.drop_class_token && !tower.class_token) {
    fields["model_type"].refuse(
        "that tower has no class token to drop, so vision_feature_select_strategy must be full");
  }
  return vision;
}

VisionConfig read_internvl(const JsonField& config, const ModelSpec& decoder, VisionLayout layout) {
  const bool original = layout != VisionLayout::internvl;
  const bool nvlm = layout == VisionLayout::nvlm;
  const JsonField fields = config["vision_config"];
  VisionConfig vision{
      .tower = original ? read_original_internvit(fields) : read_internvit(fields),
      .drop_class_token = true,
      .pixel_shuffle = true,
      .projector = {nvlm ? decoder.ffn_hidden : decoder.hidden,
                    NormOptions{NormKind::layer, kTorchNormEpsilon},
                    read_activation(config, "projector_hidden_act", Activation::gelu_erf), !nvlm}};
  TowerConfig& tower = vision.tower;
  const int64_t used = read_feature_layer(
      config, original ? "select_layer" : "vision_feature_layer", -1, tower.layers);
  if (used < tower.layers) tower.feature_layer = used;
  if (config.get("downsample_ratio", 0.5) != 0.5) {
    config["downsample_ratio"].refuse("only 0.5 is supported");
  }
  if (size(config, "force_image_size", tower.tile_height) != tower.tile_height) {
    config["force_image_size"].refuse("positions are never interpolated to another image_size");
  }
  if (original && config.get<std::string>("ps_version", nvlm ? "v2" : "v1") != "v2") {
    config.refuse("only the pixel shuffle of ps_version v2 is supported");
  }
  if (!drops_first_token(config)) {
    config["vision_feature_select_strategy"].refuse("only default is supported");
  }
  return vision;
}

}  // namespace

std::optional<ModelConfig> read_vision_config(const JsonField& config, const Path& file) {
  const auto type = config["model_type"].as<std::string>();
  const auto* known = std::ranges::find(kVisionModelTypes, type);
  if (known == kVisionModelTypes.end()) return std::nullopt;
  const auto layout = static_cast<VisionLayout>(known - kVisionModelTypes.begin());

  const JsonField text = config[config.has("llm_config") ? "llm_config" : "text_config"];
  ModelConfig result = read_decoder_config(text, file);
  if (result.family->model_type == "gpt_neox")
    text["model_type"].refuse("gpt_neox is supported only alone, not inside an image model");
  ModelSpec& model = result.model;
  result.layout = layout;
  model.tied_output |= config.get("tie_word_embeddings", false);
  model.vision = layout == VisionLayout::llava ? read_llava(config, model)
                                               : read_internvl(config, model, layout);
  check_model_sizes(model, file);
  return result;
}

std::optional<ModelConfig> read_lone_tower_config(const JsonField& config, const Path& file) {
  auto type = config.get<std::string>("model_type", "");
  const bool with_text = type == "clip" || type == "siglip";
  if (with_text) type += "_vision_model";
  ModelConfig result;
  TowerConfig& tower = result.model.vision.emplace().tower;
  if (type == "clip_vision_model" || type == "siglip_vision_model") {
    tower = read_clip_or_siglip(with_text ? config["vision_config"] : config, type);
  } else if (type == "internvl_vision") {
    result.layout = VisionLayout::internvl;
    tower = read_internvit(config);
  } else if (type == "intern_vit_6b") {
    result.layout = VisionLayout::internvl_chat;
    tower = read_original_internvit(config);
  } else {
    return std::nullopt;
  }
  check_vision_sizes(*result.model.vision, file);
  return result;
}

}  // namespace bevatron::hugging_face
