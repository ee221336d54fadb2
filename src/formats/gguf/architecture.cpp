#include "formats/gguf/architecture.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "formats/foreign/same_logits.h"
#include "formats/unfit_format.h"
#include "models/options.h"

namespace bevatron::gguf {
namespace {

void take_experts(const ModelSpec& model, ModelSpec& kept, bool normalizes) {
  const Mixture& mixture = model.mixture;
  kept.expert_layers = LayerSet::every(model.layers, 1);
  kept.mixture = {.experts = mixture.experts,
                  .width = mixture.width,
                  .router = {.chosen = mixture.router.chosen, .normalizes = normalizes}};
}

void take_shared_expert(const ModelSpec& model, ModelSpec& kept) {
  kept.mixture.shared_width = model.mixture.shared_width;
  kept.mixture.shared_gate = true;
}

/// The shortest after which a layer has attention again.
int64_t attention_period(const ModelSpec& model) {
  int64_t period = 1;
  while (model.delta_net_layers.contains(period - 1)) ++period;
  return period;
}

void like_llama(const ModelSpec& model, ModelSpec& kept) {
  if (model.has_experts()) take_experts(model, kept, true);
  kept.rotary.llama3 = model.rotary.llama3;
  kept.qkv_bias = model.qkv_bias;
  kept.linear_bias = model.linear_bias && !model.has_experts();
  kept.output_bias = model.has_output_bias() ? OutputBias::present : OutputBias::absent;
}

void like_smollm3(const ModelSpec& model, ModelSpec& kept) {
  kept.layers_without_rotary = LayerSet::every(model.layers, 4);
}

void like_qwen2(const ModelSpec& model, ModelSpec& kept) {
  kept.head_size = model.hidden / model.heads;
  kept.qkv_bias = true;
}

void like_qwen2_moe(const ModelSpec& model, ModelSpec& kept) {
  like_qwen2(model, kept);
  take_experts(model, kept, false);
  take_shared_expert(model, kept);
}

void like_qwen3(const ModelSpec& /*model*/, ModelSpec& kept) { kept.qk_norm = true; }

void like_qwen3_moe(const ModelSpec& model, ModelSpec& kept) {
  like_qwen3(model, kept);
  take_experts(model, kept, true);
}

void like_qwen3_5(const ModelSpec& model, ModelSpec& kept) {
  kept.qk_norm = kept.attention_gate = true;
  if (model.rotary.channels(model.head_size) % 2 == 0) kept.rotary.percent = model.rotary.percent;
  // llama.cpp aborts unless there are layers of both kinds.
  kept.layers = std::max<int64_t>(model.layers, 2);
  const int64_t period = std::clamp<int64_t>(attention_period(model), 2, kept.layers);
  kept.delta_net_layers = LayerSet::every(kept.layers, period).others(kept.layers);
  kept.delta_net = model.delta_net;
  kept.delta_net.value_size = model.delta_net.key_size;
}

void like_qwen3_5_moe(const ModelSpec& model, ModelSpec& kept) {
  like_qwen3_5(model, kept);
  take_experts(model, kept, true);
  take_shared_expert(model, kept);
}

/// llama.cpp aborts if every layer has a window, so each caller rules that out.
void like_gemma(const ModelSpec& model, ModelSpec& kept, int64_t window_period) {
  kept.activation = Activation::geglu_tanh;
  kept.norm_placement = NormPlacement::both;
  kept.embedding_multiplier = std::sqrt(static_cast<double>(model.hidden));
  kept.attention_window = model.attention_window;
  kept.layers_without_window = LayerSet::every(model.layers, window_period);
  kept.rotary.yarn.reset();
}

void like_gemma2(const ModelSpec& model, ModelSpec& kept) {
  kept.layers = std::max<int64_t>(model.layers, 2);
  like_gemma(model, kept, 2);
  if (model.attention_window == 0) kept.attention_window = 4096;
  kept.rotary.interpolation = 1;
  kept.attention_soft_cap = model.attention_soft_cap.value_or(50);
  kept.logit_soft_cap = model.logit_soft_cap.value_or(30);
  kept.tied_output = true;
}

void like_gemma3(const ModelSpec& model, ModelSpec& kept) {
  constexpr int64_t kPeriod = 6;
  like_gemma(model, kept, kPeriod);
  if (model.layers < kPeriod) kept.attention_window = 0;
  kept.qk_norm = true;
  kept.logit_soft_cap = model.logit_soft_cap;
  kept.window_rotary = {.base = model.window_rotary.value_or(model.rotary).base,
                        .interleaved = model.rotary.interleaved};
}

void like_gpt2(const ModelSpec& model, ModelSpec& kept) {
  kept.kv_groups = model.heads;
  kept.head_size = model.hidden / model.heads;
  kept.positions = PositionKind::learned;
  kept.rotary = model.rotary;
  kept.norm.kind = NormKind::layer;
  kept.activation = Activation::gelu_tanh;
  kept.linear_bias = kept.qkv_bias = true;
}

/// An earlier one is preferred.
constexpr Architecture kArchitectures[] = {
    {"qwen2", like_qwen2},
    {"llama", like_llama, true},
    {"smollm3", like_smollm3, true},
    {.name = "qwen2moe", .follow = like_qwen2_moe, .needs_output = true},
    {"qwen3", like_qwen3},
    {"qwen3moe", like_qwen3_moe},
    {"qwen35", like_qwen3_5},
    {"qwen35moe", like_qwen3_5_moe},
    {.name = "gemma2", .follow = like_gemma2, .layers_of_odd_scale = 46},
    {.name = "gemma3", .follow = like_gemma3, .layers_of_odd_scale = 62},
    {"gpt2", like_gpt2},
};

/// The model as `architecture` would compute it.
ModelSpec as_understood(const ModelSpec& model, const Architecture& architecture) {
  const RotaryConfig& rotary = model.rotary;
  ModelSpec kept{.layers = model.layers,
                 .hidden = model.hidden,
                 .ffn_hidden = model.ffn_hidden,
                 .heads = model.heads,
                 .kv_groups = model.kv_groups,
                 .head_size = model.head_size,
                 .positions = PositionKind::rotary,
                 .rotary = {.base = rotary.base,
                            .interleaved = rotary.interleaved,
                            .interpolation = rotary.interpolation},
                 .norm = {NormKind::rms, model.norm.epsilon, model.norm.zero_centered},
                 .activation = Activation::swiglu,
                 .linear_bias = false,
                 .qkv_bias = false,
                 .attention_scale = model.attention_scale};
  if (const auto& yarn = rotary.yarn) {
    kept.rotary.yarn = {.factor = yarn->factor,
                        .original_positions = yarn->original_positions,
                        .amplitude = yarn->amplitude};
  }
  carry_over(model, kept);
  architecture.follow(model, kept);
  kept.mixture.balancing = model.mixture.balancing;
  simplify_options(kept);
  return kept;
}

/// Within its window's length, a model is the same as one without a window.
ModelSpec on_short_texts(ModelSpec model) {
  if (model.attention_window == 0 || model.window_rotary) return model;
  model.max_positions = std::min(model.max_positions, std::exchange(model.attention_window, 0));
  simplify_options(model);
  return model;
}

void describe_rotary(const ModelSpec& model, const std::string& prefix, Metadata& metadata) {
  const RotaryConfig& rotary = model.rotary;
  metadata.count(prefix + "dimension_count", rotary.channels(model.head_size));
  metadata.real(prefix + "freq_base", rotary.base);
  if (model.attention_window > 0)
    metadata.real(prefix + "freq_base_swa", model.window_rotary.value_or(rotary).base);
  if (rotary.interpolation != 1 || rotary.yarn) {
    metadata.text(prefix + "scaling.type", rotary.yarn ? "yarn" : "linear");
    metadata.real(prefix + "scaling.factor",
                  rotary.yarn ? rotary.yarn->factor : rotary.interpolation);
  }
  if (const auto& yarn = rotary.yarn) {
    metadata.count(prefix + "scaling.original_context_length", yarn->original_positions);
    metadata.real(prefix + "scaling.attn_factor", yarn->amplitude / yarn_amplitude(yarn->factor));
  }
}

void describe_delta_net(const ModelSpec& model, const std::string& prefix, Metadata& metadata) {
  const DeltaNetShape& shape = model.delta_net;
  metadata.count(prefix + "full_attention_interval", attention_period(model));
  metadata.count(prefix + "ssm.conv_kernel", shape.conv_width);
  metadata.count(prefix + "ssm.state_size", shape.key_size);
  metadata.count(prefix + "ssm.group_count", shape.key_heads);
  metadata.count(prefix + "ssm.time_step_rank", shape.value_heads);
  metadata.count(prefix + "ssm.inner_size", shape.value_heads * shape.value_size);
  // The pairs take turns among three axes, on which a text has the same positions.
  const auto pairs = static_cast<int32_t>(model.rotary.pairs(model.head_size));
  metadata.integers(prefix + "rope.dimension_sections",
                    std::array{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
}

}  // namespace

Graph choose_graph(ModelSpec model) {
  simplify_options(model);
  std::vector<std::string> fewest;
  for (const ModelSpec& wanted : {model, on_short_texts(model)}) {
    for (const Architecture& architecture : kArchitectures) {
      auto differences =
          logit_differences(wanted, as_understood(wanted, architecture), architecture.name);
      if (differences.empty()) return {architecture, wanted};
      if (fewest.empty() || differences.size() < fewest.size()) fewest = std::move(differences);
    }
  }
  fail<UnfitFormat>(
      "--to gguf: no architecture of llama.cpp that is supported here can compute this model. "
      "Against the nearest, it has\n  {}",
      fmt::join(fewest, "\n  "));
}

double query_factor(const ModelSpec& model, const Architecture& architecture) {
  const int64_t width = model.layers == architecture.layers_of_odd_scale
                            ? model.hidden / model.heads
                            : model.head_size;
  return model.attention_scale.value_or(std::pow(static_cast<double>(model.head_size), -0.5)) *
         std::sqrt(static_cast<double>(width));
}

void describe_model(const ModelSpec& model, const Architecture& architecture, Metadata& metadata) {
  const std::string prefix = fmt::format("{}.", architecture.name);
  const Mixture& mixture = model.mixture;
  metadata.count(prefix + "vocab_size", model.vocab_size);
  metadata.count(prefix + "context_length", model.max_positions);
  metadata.count(prefix + "block_count", model.layers);
  metadata.count(prefix + "embedding_length", model.hidden);
  metadata.count(prefix + "feed_forward_length",
                 model.has_experts() ? mixture.width : model.ffn_hidden);
  metadata.count(prefix + "attention.head_count", model.heads);
  metadata.count(prefix + "attention.head_count_kv", model.kv_groups);
  metadata.count(prefix + "attention.key_length", model.head_size);
  metadata.count(prefix + "attention.value_length", model.head_size);
  metadata.real(prefix + (model.norm.kind == NormKind::rms ? "attention.layer_norm_rms_epsilon"
                                                           : "attention.layer_norm_epsilon"),
                model.norm.epsilon);
  if (model.attention_window > 0)
    metadata.count(prefix + "attention.sliding_window", model.attention_window);
  if (const auto cap = model.attention_soft_cap)
    metadata.real(prefix + "attn_logit_softcapping", *cap);
  if (const auto cap = model.logit_soft_cap)
    metadata.real(prefix + "final_logit_softcapping", *cap);
  if (model.positions == PositionKind::rotary) describe_rotary(model, prefix + "rope.", metadata);
  if (model.attention_gate) describe_delta_net(model, prefix, metadata);
  if (!model.has_experts()) return;
  metadata.count(prefix + "expert_count", mixture.experts);
  metadata.count(prefix + "expert_used_count", mixture.router.chosen);
  metadata.count(prefix + "expert_feed_forward_length", mixture.width);
  if (mixture.shared_width > 0)
    metadata.count(prefix + "expert_shared_feed_forward_length", mixture.shared_width);
}

}  // namespace bevatron::gguf
