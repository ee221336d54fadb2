#include "models/vision/tensors.h"

#include <charconv>

namespace bevatron {
namespace {

struct TensorList {
  std::vector<LogicalTensor> tensors;
  std::string_view prefix;

  void add(const std::string& name, Shape shape, bool bias = false) {
    tensors.push_back({fmt::format("{}{}.weight", prefix, name), shape});
    if (bias) tensors.push_back({fmt::format("{}{}.bias", prefix, name), {shape.rows}});
  }
  void add_norm(const std::string& name, int64_t width, const NormOptions& norm) {
    add(name, {width}, norm.kind == NormKind::layer);
  }
};

bool is_past_features(const TowerConfig& tower, std::string_view tensor) {
  if (tower.feature_layer == 0 || !tensor.starts_with(kTowerPrefix)) return false;
  tensor.remove_prefix(kTowerPrefix.size());
  constexpr std::string_view kLayers = "layers.";
  if (!tensor.starts_with(kLayers)) return tensor.starts_with("final_norm.");
  int64_t layer = 0;
  std::from_chars(tensor.data() + kLayers.size(), tensor.data() + tensor.size(), layer);
  return layer >= tower.feature_layer;
}

}  // namespace

std::vector<LogicalTensor> tower_tensors(const TowerConfig& tower) {
  const int64_t hidden = tower.hidden;
  const int64_t width = tower.heads * tower.head_size;
  TensorList list{.prefix = kTowerPrefix};
  list.add("patches", {hidden, tower.patch_values()}, tower.patch_bias);
  if (tower.class_token) list.add("class_token", {1, hidden});
  list.add("positions", {tower.tokens(), hidden});
  if (tower.input_norm) list.add_norm("input_norm", hidden, tower.norm);
  for (int64_t index = 0; index < tower.layers; ++index) {
    const std::string layer = fmt::format("layers.{}.", index);
    list.add_norm(layer + "attention_norm", hidden, tower.norm);
    for (const char* part : {"attention.query", "attention.key", "attention.value"}) {
      list.add(layer + part, {width, hidden}, tower.qkv_bias);
    }
    if (tower.qk_norm) {
      list.add(layer + "attention.query_norm", {width});
      list.add(layer + "attention.key_norm", {width});
    }
    list.add(layer + "attention.output", {hidden, width}, true);
    if (tower.layer_scale) list.add(layer + "attention_scale", {hidden});
    list.add_norm(layer + "mlp_norm", hidden, tower.norm);
    list.add(layer + "mlp.up", {tower.ffn_hidden, hidden}, true);
    list.add(layer + "mlp.down", {hidden, tower.ffn_hidden}, true);
    if (tower.layer_scale) list.add(layer + "mlp_scale", {hidden});
  }
  if (tower.final_norm) list.add_norm("final_norm", hidden, tower.norm);
  return std::move(list.tensors);
}

std::vector<LogicalTensor> vision_tensors(const VisionConfig& vision, int64_t decoder_hidden) {
  const ProjectorConfig& projector = vision.projector;
  TensorList list{tower_tensors(vision.tower), kProjectorPrefix};
  if (vision.has_projector()) {
    if (projector.norm) list.add_norm("norm", vision.feature_width(), *projector.norm);
    list.add("up", {projector.width, vision.feature_width()}, projector.bias);
    list.add("down", {decoder_hidden, projector.width}, projector.bias);
  }
  return std::move(list.tensors);
}

bool is_vector(std::string_view tensor) {
  return tensor.ends_with(".bias") || tensor.ends_with("norm.weight") ||
         tensor.ends_with("scale.weight");
}

bool has_head_rows(std::string_view tensor) {
  return tensor.find(".attention.") != tensor.npos && tensor.find(".output.") == tensor.npos;
}

bool is_frozen(const ModelSpec& model, const FrozenParts& frozen, std::string_view tensor) {
  return frozen.holds(tensor) || (model.vision && is_past_features(model.vision->tower, tensor));
}

int64_t trainable_parameter_count(const ModelSpec& model, const FrozenParts& frozen) {
  int64_t count = 0;
  for (const auto& [name, shape] : logical_tensors(model)) {
    if (!is_frozen(model, frozen, name)) count += shape.count();
  }
  return count;
}

double vision_flops_per_tile(const ModelSpec& model, const FrozenParts& frozen) {
  if (!model.vision) return 0;
  const VisionConfig& vision = *model.vision;
  const TowerConfig& tower = vision.tower;
  const auto product = [](auto... sizes) { return (static_cast<double>(sizes) * ...); };
  const int64_t width = tower.heads * tower.head_size;
  const int64_t layer =
      tower.hidden * (4 * width + 2 * tower.ffn_hidden) + 2 * tower.tokens() * width;
  const double in_tower = product(tower.used_layers(), layer, tower.tokens()) +
                          product(tower.patches(), tower.patch_values(), tower.hidden);
  const double in_projector = product(vision.embeddings_per_tile(), vision.projector.width,
                                      vision.feature_width() + model.hidden);
  return (frozen.tower ? 2 : 6) * in_tower + 6 * in_projector;
}

}  // namespace bevatron
