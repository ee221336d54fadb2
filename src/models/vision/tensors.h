#pragma once

#include <string_view>
#include <vector>

#include "models/spec.h"

namespace bevatron {

/// A tower's weights under the names that checkpoints use, each after "tower.":
///
///     patches.{weight,bias}   class_token.weight   positions.weight   input_norm.{weight,bias}
///     layers.N.{attention_norm,attention,mlp_norm,mlp}... as in a decoder
///     layers.N.attention.{query_norm,key_norm}.weight   layers.N.{attention,mlp}_scale.weight
///     final_norm.{weight,bias}
std::vector<LogicalTensor> tower_tensors(const TowerConfig& tower);

/// Those, and projector.{norm,up,down}.{weight,bias} unless the projector is yet to be made.
std::vector<LogicalTensor> vision_tensors(const VisionConfig& vision, int64_t decoder_hidden);

inline bool is_vision_tensor(std::string_view name) {
  return name.starts_with(kTowerPrefix) || name.starts_with(kProjectorPrefix);
}
/// For those tensors: whether PyTorch gives it one dimension, and whether its rows are the channels
/// of attention heads.
bool is_vector(std::string_view tensor);
bool has_head_rows(std::string_view tensor);

/// Whether a tensor of `model` never changes: its part is frozen, or it lies past the tower's
/// feature layer.
bool is_frozen(const ModelSpec& model, const FrozenParts& frozen, std::string_view tensor);
int64_t trainable_parameter_count(const ModelSpec& model, const FrozenParts& frozen);

/// Counted as flops_per_sample() does, but with no backward pass for a frozen tower.
double vision_flops_per_tile(const ModelSpec& model, const FrozenParts& frozen);

}  // namespace bevatron
