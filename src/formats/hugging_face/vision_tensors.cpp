#include <algorithm>
#include <array>

#include "formats/hugging_face/vision.h"
#include "models/vision/tensors.h"

namespace bevatron::hugging_face {
namespace {

/// A module's names in LLaVA, in transformers' InternVL, and in the original InternVL and NVLM.
/// One that ends in '!' is the whole name of a bare parameter.
struct TowerModule {
  std::string_view ours;
  std::array<std::string_view, 3> theirs;
};

// Modules that share a name are stacked into one tensor.
constexpr auto kTowerModules = std::to_array<TowerModule>({
    {"patches",
     {"embeddings.patch_embedding", "embeddings.patch_embeddings.projection",
      "embeddings.patch_embedding"}},
    {"class_token",
     {"embeddings.class_embedding!", "embeddings.cls_token!", "embeddings.class_embedding!"}},
    {"positions",
     {"embeddings.position_embedding", "embeddings.position_embeddings!",
      "embeddings.position_embedding!"}},
    {"input_norm", {"pre_layrnorm", "", ""}},
    {"attention_norm", {"layer_norm1", "layernorm_before", "norm1"}},
    {"attention.query", {"self_attn.q_proj", "attention.q_proj", "attn.qkv"}},
    {"attention.key", {"self_attn.k_proj", "attention.k_proj", "attn.qkv"}},
    {"attention.value", {"self_attn.v_proj", "attention.v_proj", "attn.qkv"}},
    {"attention.query_norm", {"", "attention.q_norm", "attn.q_norm"}},
    {"attention.key_norm", {"", "attention.k_norm", "attn.k_norm"}},
    {"attention.output", {"self_attn.out_proj", "attention.projection_layer", "attn.proj"}},
    {"attention_scale", {"", "lambda_1!", "ls1!"}},
    {"mlp_norm", {"layer_norm2", "layernorm_after", "norm2"}},
    {"mlp.up", {"mlp.fc1", "mlp.fc1", "mlp.fc1"}},
    {"mlp.down", {"mlp.fc2", "mlp.fc2", "mlp.fc2"}},
    {"mlp_scale", {"", "lambda_2!", "ls2!"}},
    {"final_norm", {"post_layernorm", "layernorm", ""}},
    {"projector.norm", {"", "multi_modal_projector.layer_norm", "mlp1.0"}},
    {"projector.up",
     {"multi_modal_projector.linear_1", "multi_modal_projector.linear_1", "mlp1.1"}},
    {"projector.down",
     {"multi_modal_projector.linear_2", "multi_modal_projector.linear_2", "mlp1.3"}},
});
constexpr std::array kTowerPrefixes{"vision_tower.vision_model.", "vision_tower.", "vision_model."};

size_t column_of(VisionLayout layout) { return std::min<size_t>(static_cast<size_t>(layout), 2); }

bool strip(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return false;
  name.remove_prefix(prefix.size());
  return true;
}

std::string their_name(std::string_view ours, VisionLayout layout) {
  std::string name = strip(ours, kTowerPrefix) ? kTowerPrefixes.at(column_of(layout)) : "";
  if (const auto within = split_layer_name(ours, "layers.")) {
    name += fmt::format("encoder.{}.{}.", layout == VisionLayout::internvl ? "layer" : "layers",
                        within->layer);
    ours = within->rest;
  }
  const size_t dot = ours.rfind('.');
  const auto* module = std::ranges::find(kTowerModules, ours.substr(0, dot), &TowerModule::ours);
  require(module != kTowerModules.end(), "a tensor has no name in transformers");
  const std::string_view theirs = module->theirs.at(column_of(layout));
  if (theirs.ends_with('!')) return name.append(theirs.substr(0, theirs.size() - 1));
  return name.append(theirs).append(ours.substr(dot));
}

/// Gives the embeddings the dimensions that they have in `layout`.
void set_dims(ForeignTensor& tensor, const TowerConfig& tower, VisionLayout layout) {
  const std::string& ours = tensor.segments.front().name;
  const bool class_token = ours.ends_with("class_token.weight");
  if (ours.ends_with("patches.weight")) {
    tensor.dims = {tower.hidden, 3, tower.patch, tower.patch};
  } else if (layout != VisionLayout::llava && (class_token || ours.ends_with("positions.weight"))) {
    tensor.dims = {1, tensor.shape.rows, tower.hidden};
  } else if (class_token) {
    tensor.dims = {tower.hidden};
    tensor.transposed = true;
  }
}

}  // namespace

std::vector<ForeignTensor> vision_model_tensors(const ModelConfig& config) {
  const VisionConfig& vision = config.model.vision.value();
  const int64_t padding = config.padding_heads * vision.tower.head_size;
  std::vector<ForeignTensor> tensors;
  for (const auto& [ours, shape] : vision_tensors(vision, config.model.hidden)) {
    const std::string name = their_name(ours, config.layout);
    auto tensor = std::ranges::find(tensors.rbegin(), tensors.rend(), name, &ForeignTensor::name);
    if (tensor == tensors.rend()) {
      tensors.push_back({.name = name, .vector = is_vector(ours)});
      tensor = tensors.rbegin();
    }
    tensor->stack(ours, {0, 0, shape});
    if (ours.ends_with("attention.output.weight")) tensor->shape.cols += padding;
    if (padding > 0 && has_head_rows(ours)) tensor->pad(padding);
    set_dims(*tensor, vision.tower, config.layout);
  }
  return tensors;
}

std::string canonical_name(std::string_view key, const ModelConfig& config) {
  const bool lone_tower = config.model.layers == 0;
  strip(key, "model.");
  if (strip(key, kDecoderPrefix)) return std::string(key);
  const bool in_tower = strip(key, "vision_tower.");
  if (!strip(key, "vision_model.") && !in_tower) {
    if (!lone_tower) return std::string(key);
    for (const char* other : {"text_", "logit_", "visual_projection."}) {
      if (key.starts_with(other)) return {};
    }
  }
  // These serve only the pooled output, or follow from the config.
  const bool idle_norm =
      key.starts_with("post_layernorm.") && !config.model.vision->tower.final_norm;
  if (idle_norm || key.starts_with("head.") || key.ends_with("position_ids")) return {};
  return kTowerPrefixes.at(column_of(config.layout)) + std::string(key);
}

}  // namespace bevatron::hugging_face
