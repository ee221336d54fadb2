#include <cmath>

#include "formats/megatron/vision.h"
#include "formats/unfit_format.h"
#include "models/vision/presets.h"

namespace bevatron::megatron {
namespace {

/// The tensors whose names have one prefix.
struct Part {
  const FoundTensors& found;
  std::string prefix;

  bool has(const std::string& name) const { return found.matrices.contains(prefix + name); }
  Shape shape(const std::string& name) const { return found.at(prefix + name).shape(); }
};

int64_t square_root(int64_t value) { return std::llround(std::sqrt(static_cast<double>(value))); }

int64_t size_in(const PickleFields& args, std::string_view key, int64_t fallback, int64_t most) {
  const int64_t value = args.get(key, fallback);
  if (value < 1 || value > most) fail("{}: `{}` cannot be {}", args.origin(), key, value);
  return value;
}

/// Every run of Megatron has an img_h, so it counts only if it explains the positions.
void read_tile_size(const PickleFields& args, const Part& tensors, TowerConfig& tower) {
  tower.patch = std::max<int64_t>(square_root(tensors.shape("conv1.weight").cols / 3), 1);
  const int64_t tokens = tensors.shape("position_embeddings.weight").rows;
  tower.tile_height = size_in(args, "img_h", 1, 1 << 16);
  tower.tile_width = size_in(args, "img_w", 1, 1 << 16);
  if (tower.tokens() == tokens && args.get<int64_t>("patch_dim", 0) == tower.patch) return;
  tower.tile_height = tower.tile_width =
      tower.patch * square_root(std::max<int64_t>(tokens - (tower.class_token ? 1 : 0), 0));
}

TowerConfig read_tower(const PickleFields& args, const Part& tensors, int64_t tp,
                       const ModelSpec& decoder) {
  const auto in_layer = [](int64_t layer) { return fmt::format("{}{}.", kLayerPrefix, layer); };
  const Part layer{tensors.found, tensors.prefix + in_layer(0)};
  TowerKind kind = tensors.has("ln_pre.weight") ? TowerKind::clip : TowerKind::siglip;
  if (layer.has("ls1")) kind = TowerKind::internvit;
  TowerConfig tower = standard_tower(kind);
  // Its flag has a default, which only a multimodal run makes use of.
  const auto type = args.get<std::string>("vision_model_type", "");
  if (args.has("language_model_type") && !type.empty() && !type.starts_with(name_of(kind))) {
    fail("{} has vision_model_type {}, which is not supported", args.origin(), type);
  }

  const int64_t hidden = tensors.shape("conv1.weight").rows;
  // Megatron's InternViT has the language model's head size.
  if (kind == TowerKind::internvit && hidden != tower.hidden) tower.head_size = decoder.head_size;
  // Its InternViT-300M has its own.
  if (kind == TowerKind::internvit && hidden == 1024) tower.head_size = 64;
  tower.hidden = hidden;
  tower.head_size = size_in(args, "vision_kv_channels", tower.head_size, 1 << 14);
  tower.heads = size_in(args, "vision_num_attention_heads", hidden / tower.head_size, 1 << 12);
  tower.ffn_hidden = layer.shape("mlp.linear_fc2.weight").cols * tp;
  tower.layers = 1;
  while (tensors.has(in_layer(tower.layers) + "mlp.linear_fc2.weight")) ++tower.layers;
  read_tile_size(args, tensors, tower);

  tower.qkv_bias = layer.has("self_attention.linear_qkv.bias");
  tower.qk_norm = layer.has("self_attention.q_layernorm.weight");
  tower.norm = {layer.has("mlp.linear_fc1.layer_norm_bias") ? NormKind::layer : NormKind::rms,
                args.get("vision_norm_epsilon",
                         kind == TowerKind::clip ? decoder.norm.epsilon : tower.norm.epsilon)};
  return tower;
}

ProjectorConfig read_projector(const PickleFields& args, const Part& first_layer, int64_t tp,
                               const ModelSpec& decoder) {
  ProjectorConfig projector{.width = first_layer.shape("weight").rows * tp,
                            .bias = first_layer.has("bias")};
  if (!first_layer.has("layer_norm_weight")) return projector;
  projector.norm = {first_layer.has("layer_norm_bias") ? NormKind::layer : NormKind::rms,
                    args.get("projector_norm_epsilon",
                             projector.bias ? kTorchNormEpsilon : decoder.norm.epsilon)};
  return projector;
}

}  // namespace

std::optional<VisionConfig> read_vision(const PickleFields& args, const FoundTensors& tensors,
                                        int64_t tp, const ModelSpec& decoder) {
  const Part tower{tensors, std::string(kVisionPrefix)};
  if (!tower.has("conv1.weight")) return std::nullopt;
  VisionConfig vision{read_tower(args, tower, tp, decoder)};
  const Part projector{tensors, "vision_projection.encoder.linear_fc1."};
  if (!projector.has("weight")) return vision;
  vision.projector = read_projector(args, projector, tp, decoder);
  vision.pixel_shuffle = projector.shape("weight").cols == 4 * vision.tower.hidden;
  vision.drop_class_token = vision.tower.class_token &&
                            (vision.pixel_shuffle || args.get("disable_vision_class_token", false));
  return vision;
}

void add_vision_doubts(const PickleFields& args, const VisionConfig& vision,
                       std::vector<Doubt>& doubts) {
  const TowerConfig& tower = vision.tower;
  // Another width needs an edit of Megatron's source, which may have changed the heads as well.
  if (tower.kind != TowerKind::internvit && tower.hidden != standard_tower(tower.kind).hidden &&
      !args.has("vision_kv_channels")) {
    doubts.push_back(Doubt::tower_heads);
  }
}

std::optional<ImageFormat> read_image_format(const PickleFields& args, const VisionConfig& vision) {
  if (!args.has("tokenizer_prompt_format")) return std::nullopt;
  for (const char* key : {"use_area_weighted_aspect_ratio", "dynamic_resolution"}) {
    if (!args.get(key, false)) continue;
    fail("{} was fed its images with `{}`, which is not supported", args.origin(), key);
  }
  ImageFormat format = standard_image_format(vision);
  format.prompt_format = args.get<std::string>("tokenizer_prompt_format");
  if (args.get("use_tiling", false)) {
    format.tiling.max_tiles = size_in(args, "max_num_tiles", 1, 1 << 10);
    format.tiling.thumbnail = args.get("use_thumbnail", false);
  }
  format.tile_tags = args.get("use_tile_tags", false);
  if (args.get<std::string>("language_model_type", "") == "yi-34b") {
    format.last_tile_tag = "<tile_global>";
  }
  if (const auto tags = args.get<std::string>("image_tag_type", ""); !tags.empty()) {
    if (tags != "nvlm" && tags != "internvl") {
      fail("{} has image_tag_type {}, which is not supported", args.origin(), tags);
    }
    format.before_image = tags == "nvlm" ? "<Image>" : "<img>";
    format.after_image = tags == "nvlm" ? "</Image>" : "</img>";
  }
  return format;
}

void fit_vision(VisionConfig& vision, int64_t tp) {
  TowerConfig& tower = vision.tower;
  const TowerConfig standard = standard_tower(tower.kind);
  const auto need = [&](bool holds, std::string_view otherwise) {
    if (holds) return;
    fail<UnfitFormat>("--to megatron: Megatron's {} cannot have {}", name_of(tower.kind),
                      otherwise);
  };
  need(tower.activation == standard.activation, "this tower's activation");
  need(vision.projector.activation == Activation::gelu_erf, "this projector's activation");
  need(tower.feature_layer == 0 || !standard.final_norm, "features from before its final norm");
  need(tower.tile_height % tower.patch == 0 && tower.tile_width % tower.patch == 0,
       "tiles that end inside a patch");
  if (tower.ffn_hidden % tp != 0 || vision.projector.width % tp != 0) {
    fail<UsageError>(
        "--tensor-model-parallel-size {} does not divide the tower's {} and the projector's {} MLP "
        "channels; choose a size that does",
        tp, tower.ffn_hidden, vision.projector.width);
  }
  tower.layers = tower.used_layers();
  tower.feature_layer = 0;
  tower.final_norm = standard.final_norm;
}

Pickled::Entries vision_arguments(const VisionConfig& vision) {
  const TowerConfig& tower = vision.tower;
  const std::optional<NormOptions>& norm = vision.projector.norm;
  return {{"vision_model_type", name_of(tower.kind)},
          {"img_h", tower.tile_height},
          {"img_w", tower.tile_width},
          {"patch_dim", tower.patch},
          {"disable_vision_class_token", vision.drop_class_token},
          {"pixel_shuffle", vision.pixel_shuffle},
          // Megatron has no flags for the rest.
          {"vision_num_attention_heads", tower.heads},
          {"vision_kv_channels", tower.head_size},
          {"vision_norm_epsilon", tower.norm.epsilon},
          {"projector_norm_epsilon", norm ? Pickled(norm->epsilon) : Pickled()}};
}

}  // namespace bevatron::megatron
