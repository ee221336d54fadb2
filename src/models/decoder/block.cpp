#include "models/decoder/block.h"

#include <cmath>
#include <memory>

#include "nn/recomputed_branch.h"

namespace bevatron {
namespace {

/// Two branches per layer add to the residual stream, whose variance should not grow with depth.
double branch_init_std(const ModelSpec& model) {
  return model.init_std / std::sqrt(2.0 * static_cast<double>(model.layers));
}

/// Dropout comes last, so it moves behind a norm that follows the branch.
double branch_dropout(const ModelSpec& model) {
  return model.norm_placement == NormPlacement::before ? model.hidden_dropout : 0;
}

ResidualConfig residual_of(const ModelSpec& model) {
  ResidualConfig residual{.width = model.hidden,
                          .multiplier = model.residual_multiplier.value_or(1),
                          .dropout = model.hidden_dropout - branch_dropout(model)};
  if (model.norm_placement != NormPlacement::after) residual.input_norm = model.norm;
  if (model.norm_placement != NormPlacement::before) residual.output_norm = model.norm;
  return residual;
}

AttentionConfig attention_of(const ModelSpec& model, int64_t layer) {
  AttentionConfig attention{.hidden = model.hidden,
                            .heads = model.heads,
                            .kv_groups = model.kv_groups,
                            .head_size = model.head_size,
                            .qkv_bias = model.qkv_bias,
                            .output_bias = model.has_output_bias(),
                            .weight_dropout = model.attention_dropout,
                            .output_dropout = branch_dropout(model),
                            .init_std = model.init_std,
                            .output_init_std = branch_init_std(model),
                            .rotary_interleaved = model.rotary.interleaved,
                            .window = model.has_window(layer) ? model.attention_window : 0,
                            .scale = model.attention_scale,
                            .soft_cap = model.attention_soft_cap.value_or(0),
                            .softmax = model.softmax,
                            .gated = model.attention_gate};
  if (model.qk_norm || model.wide_qk_norm)
    attention.qk_norm = {model.norm, model.wide_qk_norm, model.decays_qk_norm};
  if (model.gainless_qk_norm)
    attention.qk_norm = {.norm = {NormKind::rms, model.norm.epsilon}, .gainless = true};
  if (!model.layers_without_rotary.contains(layer)) {
    const bool own = model.window_rotary && model.has_window(layer);
    attention.rotary = own ? &Pass::window_rotary : &Pass::rotary;
  }
  return attention;
}

std::optional<LatentConfig> latent_of(const ModelSpec& model) {
  if (!model.latent) return std::nullopt;
  LatentConfig latent{*model.latent, model.norm};
  latent.norm.epsilon = model.latent->norm_epsilon.value_or(model.norm.epsilon);
  return latent;
}

std::optional<DeltaNetConfig> delta_net_of(const ModelSpec& model, int64_t layer) {
  if (!model.delta_net_layers.contains(layer)) return std::nullopt;
  // Its own norm holds plain gains even where the others are zero-centred, as in Qwen3.5.
  return DeltaNetConfig{.hidden = model.hidden,
                        .shape = model.delta_net,
                        .norm = {model.norm.kind, model.norm.epsilon},
                        .output_dropout = branch_dropout(model),
                        .init_std = model.init_std,
                        .output_init_std = branch_init_std(model)};
}

MlpConfig mlp_of(const ModelSpec& model) {
  return {.hidden = model.hidden,
          .width = model.ffn_hidden,
          .activation = model.activation,
          .bias = model.linear_bias,
          .dropout = branch_dropout(model),
          .init_std = model.init_std,
          .output_init_std = branch_init_std(model),
          .limits = model.gate_limits};
}

std::optional<MixtureConfig> mixture_of(const ModelSpec& model, int64_t layer) {
  if (!model.expert_layers.contains(layer)) return std::nullopt;
  const std::vector<int64_t>& layers = model.expert_layers.numbers;
  return MixtureConfig{model.mixture, mlp_of(model),
                       std::ranges::lower_bound(layers, layer) - layers.begin()};
}

template <class Kind>
DecoderBlock::Layer as_branch(const LayerContext& context, const std::string& prefix,
                              const auto&... config) {
  return [layer = std::make_shared<const Kind>(context, prefix, config...)](
             const Pass& pass, const Var& x) { return (*layer)(pass, x); };
}

DecoderBlock::Layer make_mixer(const LayerContext& context, const std::string& prefix,
                               const LayerSpec& spec) {
  if (spec.delta_net) return as_branch<DeltaNet>(context, prefix + "delta_net.", *spec.delta_net);
  if (spec.latent)
    return as_branch<LatentAttention>(context, prefix + "attention.", spec.attention, *spec.latent);
  return as_branch<SelfAttention>(context, prefix + "attention.", spec.attention);
}

DecoderBlock::Layer make_feed_forward(const LayerContext& context, const std::string& prefix,
                                      const LayerSpec& spec) {
  DecoderBlock::Layer layer =
      spec.mixture ? as_branch<MixtureOfExperts>(context, prefix + "mlp.", *spec.mixture)
                   : as_branch<Mlp>(context, prefix + "mlp.", spec.mlp);
  if (!spec.recompute_feed_forward) return layer;
  return [&backend = context.backend, layer = std::move(layer)](const Pass& pass, const Var& x) {
    return recomputed_branch(backend, pass, x, layer);
  };
}

void select_recomputed(LayerSpec& spec, const RecomputedModules& modules) {
  spec.attention.recompute_core = modules.core;
  if (spec.latent) spec.latent->recompute_expansion = modules.latent_expansion;
  if (spec.delta_net) {
    spec.delta_net->recompute_core = modules.core;
    spec.delta_net->recompute_output = modules.core || modules.delta_net_output;
  }
  spec.recompute_feed_forward = spec.mixture ? modules.mixture : modules.mlp;
  if (spec.mixture) spec.mixture->recompute_shared = modules.shared_experts && !modules.mixture;
}

}  // namespace

LayerSpec layer_spec(const ModelSpec& model, int64_t index) {
  return {.residual = residual_of(model),
          .attention = attention_of(model, index),
          .latent = latent_of(model),
          .delta_net = delta_net_of(model, index),
          .mlp = mlp_of(model),
          .mixture = mixture_of(model, index),
          .parallel = model.parallel_branches,
          .reads_neighbours = model.retro && has_cross_attention(index, model.layers)};
}

LayerSpec layer_spec(const ModelSpec& model, const ExecutionConfig& execution, int64_t index) {
  LayerSpec spec = layer_spec(model, index);
  select_recomputed(spec, execution.recompute.selected());
  spec.attention.exchange = execution.context_exchange(index);
  return spec;
}

DecoderBlock::DecoderBlock(const LayerContext& context, const std::string& prefix,
                           const LayerSpec& spec)
    : parallel_(spec.parallel),
      around_mixer_(context, prefix + "attention", spec.residual),
      mixer_(make_mixer(context, prefix, spec)),
      around_mlp_(context, prefix + "mlp", spec.residual),
      mlp_(make_feed_forward(context, prefix, spec)) {}

}  // namespace bevatron
