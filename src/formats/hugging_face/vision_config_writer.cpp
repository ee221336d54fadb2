#include <nlohmann/json.hpp>

#include "base/numbers.h"
#include "checkpoint/folders.h"
#include "formats/hugging_face/vision.h"
#include "formats/unfit_format.h"

namespace bevatron::hugging_face {
namespace {

void expect(bool holds, std::string_view otherwise) {
  if (holds) return;
  fail<UnfitFormat>(
      "--to hf: none of LLaVA, InternVL and NVLM can compute this model, because it has {}",
      otherwise);
}

void fit_llava(VisionConfig& vision, const ModelSpec& decoder) {
  TowerConfig& tower = vision.tower;
  expect(!vision.pixel_shuffle, "CLIP or SigLIP with a pixel shuffle");
  expect(!vision.projector.norm, "CLIP or SigLIP with a norm in the projector");
  expect(vision.projector.width == decoder.hidden,
         "CLIP or SigLIP with a projector that is not as wide as the language model");
  expect(!tower.final_norm || tower.feature_layer > 0,
         "features from after the tower's final norm (see --vision-feature-layer)");
  tower.feature_layer = tower.used_layers();
  tower.final_norm = true;
}

VisionLayout fit_internvl(VisionConfig& vision, const ModelSpec& decoder) {
  ProjectorConfig& projector = vision.projector;
  expect(vision.pixel_shuffle, "InternViT without a pixel shuffle");
  expect(projector.norm && projector.norm->kind == NormKind::layer,
         "InternViT without a LayerNorm in the projector");
  if (projector.width == decoder.hidden) {
    projector.bias = true;
    const bool fits =
        !vision.tower.qk_norm || vision.tower.norm.epsilon == kInternVlQueryKeyEpsilon;
    return fits ? VisionLayout::internvl : VisionLayout::internvl_chat;
  }
  expect(projector.width == decoder.ffn_hidden && !projector.bias,
         "a projector that is as wide as neither the language model nor, without biases, its MLP");
  return VisionLayout::nvlm;
}

const char* activation_name(Activation activation) {
  if (activation == Activation::gelu_tanh) return "gelu_pytorch_tanh";
  return activation == Activation::quick_gelu ? "quick_gelu" : "gelu";
}

OrderedJson tower_json(const TowerConfig& tower, VisionLayout layout) {
  OrderedJson members{{"num_hidden_layers", tower.layers},
                      {"hidden_size", tower.hidden},
                      {"intermediate_size", tower.ffn_hidden},
                      {"num_attention_heads", tower.heads},
                      {"image_size", tower.tile_height},
                      {"patch_size", tower.patch},
                      {"hidden_act", activation_name(tower.activation)},
                      {"layer_norm_eps", tower.norm.epsilon}};
  OrderedJson own{{"model_type", "clip_vision_model"}};
  const char* norm = tower.norm.kind == NormKind::rms ? "rms_norm" : "layer_norm";
  if (tower.kind == TowerKind::siglip) {
    own = {{"model_type", "siglip_vision_model"}, {"vision_use_head", false}};
  } else if (layout == VisionLayout::internvl) {
    own = {{"model_type", "internvl_vision"},
           {"norm_type", norm},
           {"attention_bias", tower.qkv_bias},
           {"use_qk_norm", tower.qk_norm}};
  } else if (layout != VisionLayout::llava) {
    own = {{"model_type", "intern_vit_6b"},
           {"norm_type", norm},
           {"qkv_bias", tower.qkv_bias},
           {"qk_normalization", tower.qk_norm}};
  }
  own.update(members);
  return own;
}

const char* select_strategy(const VisionConfig& vision) {
  return vision.drop_class_token ? "default" : "full";
}

}  // namespace

void choose_vision_layout(ModelConfig& config) {
  VisionConfig& vision = config.model.vision.value();
  const TowerConfig& tower = vision.tower;
  expect(vision.has_projector(), "no projector yet");
  expect(config.family->model_type != "gpt_neox", "a gpt_neox decoder beside a vision tower");
  expect(tower.heads * tower.head_size == tower.hidden,
         "a tower whose heads do not add up to its width");
  expect(tower.tile_height == tower.tile_width, "tiles that are not square");
  if (tower.kind != TowerKind::internvit) return fit_llava(vision, config.model);
  config.layout = fit_internvl(vision, config.model);
  constexpr int64_t kNvlmRanks = 8;
  if (config.layout == VisionLayout::nvlm) {
    config.padding_heads = round_up(tower.heads, kNvlmRanks) - tower.heads;
  }
}

OrderedJson vision_config_json(const ModelConfig& config, const OrderedJson& decoder,
                               int32_t image_id) {
  constexpr std::array kClasses{"LlavaForConditionalGeneration", "InternVLForConditionalGeneration",
                                "InternVLChatModel", "NVLM_D"};
  const VisionConfig& vision = config.model.vision.value();
  const TowerConfig& tower = vision.tower;
  const auto index = static_cast<size_t>(config.layout);
  const int64_t feature_layer = tower.used_layers() - tower.layers - 1;
  OrderedJson members{{"architectures", OrderedJson::array({kClasses.at(index)})},
                      {"model_type", kVisionModelTypes.at(index)},
                      {"tie_word_embeddings", config.model.tied_output},
                      {"vision_config", tower_json(tower, config.layout)}};
  if (config.layout == VisionLayout::llava) {
    members.update(
        {{"image_token_index", image_id}, {"multimodal_projector_bias", vision.projector.bias}});
  } else {
    members.update({{"image_token_id", image_id}, {"downsample_ratio", 0.5}});
  }
  if (config.layout == VisionLayout::llava || config.layout == VisionLayout::internvl) {
    members.update({{"text_config", decoder},
                    {"image_seq_length", vision.embeddings_per_tile()},
                    {"projector_hidden_act", activation_name(vision.projector.activation)},
                    {"vision_feature_layer", feature_layer},
                    {"vision_feature_select_strategy", select_strategy(vision)}});
  } else {
    members.update({{"llm_config", decoder},
                    {"select_layer", feature_layer},
                    {"force_image_size", tower.tile_height},
                    {"ps_version", "v2"}});
  }
  return members;
}

std::string_view image_token(VisionLayout layout) {
  if (layout == VisionLayout::nvlm) return "<|vision_pad|>";
  return layout == VisionLayout::llava ? kImageMarker : "<IMG_CONTEXT>";
}

void write_processor(const ModelConfig& config, const ImageFormat& format, const Path& folder) {
  const VisionConfig& vision = config.model.vision.value();
  const Tiling& tiling = format.tiling;
  const OrderedJson tile{{"height", tiling.tile_height}, {"width", tiling.tile_width}};
  const Resizing resizing = format.resizing.value_or(Resizing());
  const int64_t height = std::max(resizing.height, tiling.tile_height);
  const int64_t width = std::max(resizing.width, tiling.tile_width);
  const bool crops =
      tiling.center_crop || height != tiling.tile_height || width != tiling.tile_width;
  OrderedJson images{
      {"size", tiling.center_crop ? OrderedJson{{"shortest_edge", height}}
                                  : OrderedJson{{"height", height}, {"width", width}}},
      {"resample", static_cast<int>(resizing.filter)},
      {"image_mean", format.mean},
      {"image_std", format.deviation}};
  OrderedJson processor;
  if (config.layout == VisionLayout::llava) {
    const bool pads = resizing.pad_to_square;
    images.update({{"image_processor_type", pads ? "LlavaImageProcessor" : "CLIPImageProcessor"},
                   {"do_pad", pads},
                   {"do_center_crop", crops},
                   {"crop_size", tile}});
    processor = {{"processor_class", "LlavaProcessor"},
                 {"image_token", image_token(config.layout)},
                 {"patch_size", format.patch},
                 {"num_additional_image_tokens", vision.tower.class_token ? 1 : 0},
                 {"vision_feature_select_strategy", select_strategy(vision)}};
  } else if (config.layout == VisionLayout::internvl) {
    images.update({{"image_processor_type", "GotOcr2ImageProcessor"},
                   {"crop_to_patches", tiling.max_tiles > 1},
                   {"max_patches", tiling.max_tiles}});
    processor = {{"processor_class", "InternVLProcessor"},
                 {"image_seq_length", vision.embeddings_per_tile()}};
  } else {
    return;
  }
  write_durably(folder / kImageProcessorName, json_text(images, JsonSpacing::lines) + '\n');
  write_durably(folder / kProcessorName, json_text(processor, JsonSpacing::lines) + '\n');
}

}  // namespace bevatron::hugging_face
