#include "formats/megatron/names.h"

#include <fmt/core.h>

#include <array>
#include <span>
#include <utility>

#include "formats/foreign/foreign_tensor.h"
#include "formats/megatron/vision.h"

namespace bevatron::megatron {
namespace {

using Rename = std::pair<std::string_view, std::string_view>;

// Applied in order, to the start of a key.
constexpr auto kModelRenames = std::to_array<Rename>({
    {"module.", ""},
    {"language_model.", ""},
    {"encoder.", "decoder."},
    {"transformer.", "decoder."},
    {"decoder.final_norm.", "decoder.final_layernorm."},
});

// Applied in order, to what follows a layer's number.
constexpr auto kLayerRenames = std::to_array<Rename>({
    {"attention.", "self_attention."},
    {"input_norm.", "self_attention.linear_qkv.layer_norm_"},
    {"input_layernorm.", "self_attention.linear_qkv.layer_norm_"},
    {"self_attention.query_key_value.", "self_attention.linear_qkv."},
    {"self_attention.layernorm_qkv.", "self_attention.linear_qkv."},
    {"self_attention.dense.", "self_attention.linear_proj."},
    {"self_attention.linear_q_up_proj.layer_norm_", "self_attention.q_layernorm."},
    {"self_attention.linear_kv_up_proj.layer_norm_", "self_attention.kv_layernorm."},
    {"self_attention.proj.", "self_attention.linear_proj."},
    {"post_attention_norm.", "mlp.linear_fc1.layer_norm_"},
    {"post_attention_layernorm.", "mlp.linear_fc1.layer_norm_"},
    {"post_inter_attention_norm.", "mlp.linear_fc1.layer_norm_"},
    {"post_inter_attention_layernorm.", "mlp.linear_fc1.layer_norm_"},
    {"pre_mlp_layernorm.norm.", "mlp.linear_fc1.layer_norm_"},
    {"pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"},
    {"inter_attention.query.", "cross_attention.attn.linear_q."},
    {"inter_attention.key_value.", "cross_attention.attn.linear_kv."},
    {"inter_attention.dense.", "cross_attention.attn.linear_proj."},
    {"retriever.layers.", kEncoderPrefix},
    {"layernorm_mlp.layer_norm_", "mlp.linear_fc1.layer_norm_"},
    {"mlp.dense_h_to_4h.", "mlp.linear_fc1."},
    {"layernorm_mlp.fc1_", "mlp.linear_fc1."},
    {"mlp.dense_4h_to_h.", "mlp.linear_fc2."},
    {"layernorm_mlp.fc2_", "mlp.linear_fc2."},
});

std::string renamed(std::string_view key, std::span<const Rename> renames) {
  std::string name(key);
  for (const auto& [from, to] : renames) {
    if (name.starts_with(from)) name.replace(0, from.size(), to);
  }
  return name;
}

/// Grouped experts have their number at the end: "mlp.experts.linear_fc1.weight3".
std::string ungrouped(const std::string& name) {
  const size_t number = name.find_last_not_of("0123456789") + 1;
  if (!name.starts_with("mlp.experts.linear_fc") || number == name.size()) return name;
  return fmt::format("{}{}.{}", kExpertPrefix, name.substr(number),
                     name.substr(kExpertsModule.size(), number - kExpertsModule.size()));
}

std::string name_in_layer(std::string_view key) { return ungrouped(renamed(key, kLayerRenames)); }

std::string name_in_look_ahead(std::string_view key) {
  for (const std::string_view module : {kMtpLayer, kNewerMtpLayer}) {
    if (key.starts_with(module))
      return fmt::format("{}{}", kMtpLayer, name_in_layer(key.substr(module.size())));
  }
  return std::string(key);
}

}  // namespace

std::string core_name(std::string_view key) {
  std::string name = renamed(key, kModelRenames);
  if (const auto depth = split_layer_name(name, kMtpPrefix)) {
    return fmt::format("{}{}.{}", kMtpPrefix, depth->layer, name_in_look_ahead(depth->rest));
  }
  const std::string prefix =
      fmt::format("{}{}", name.starts_with(kVisionPrefix) ? kVisionPrefix : "", kLayerPrefix);
  const auto within = split_layer_name(name, prefix);
  if (!within) return name;
  std::string rest = name_in_layer(within->rest);
  if (const auto inner = split_layer_name(rest, kEncoderPrefix)) {
    rest = fmt::format("{}{}.{}", kEncoderPrefix, inner->layer, name_in_layer(inner->rest));
  }
  return fmt::format("{}{}.{}", prefix, within->layer, rest);
}

std::optional<std::string> newer_name(std::string_view key) {
  const auto depth = split_layer_name(key, kMtpPrefix);
  if (!depth || !depth->rest.starts_with(kMtpLayer)) return std::nullopt;
  return fmt::format("{}{}.{}{}", kMtpPrefix, depth->layer, kNewerMtpLayer,
                     depth->rest.substr(kMtpLayer.size()));
}

bool is_dispensable(std::string_view key) {
  return key.find("_extra_state") != key.npos || key.ends_with("inv_freq");
}

}  // namespace bevatron::megatron
