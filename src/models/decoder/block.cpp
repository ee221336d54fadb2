#include "models/decoder/block.h"

#include <cmath>

namespace bevatron {
namespace {

/// Two branches per layer add to the residual stream, whose variance should not grow with depth.
double output_init_std(const ModelSpec& config) {
  return config.init_std / std::sqrt(2.0 * static_cast<double>(config.layers));
}

}  // namespace

AttentionConfig attention_config(const ModelSpec& config, bool recompute_attention, bool causal) {
  return {.hidden = config.hidden,
          .heads = config.heads,
          .kv_groups = config.kv_groups,
          .head_size = config.head_size,
          .qkv_bias = config.qkv_bias,
          .output_bias = config.linear_bias,
          .rotary_interleaved = config.rotary.interleaved,
          .weight_dropout = config.attention_dropout,
          .output_dropout = config.hidden_dropout,
          .init_std = config.init_std,
          .output_init_std = output_init_std(config),
          .recompute_core = recompute_attention,
          .causal = causal};
}

DecoderBlock::DecoderBlock(const LayerContext& context, const ModelSpec& config,
                           const std::string& prefix, bool recompute_attention, bool causal)
    : attention_norm_(context, prefix + "attention_norm", config.hidden, config.norm),
      attention_(context, prefix + "attention.",
                 attention_config(config, recompute_attention, causal)),
      mlp_norm_(context, prefix + "mlp_norm", config.hidden, config.norm),
      mlp_(context, prefix + "mlp.",
           {.hidden = config.hidden,
            .width = config.ffn_hidden,
            .activation = config.activation,
            .bias = config.linear_bias,
            .dropout = config.hidden_dropout,
            .init_std = config.init_std,
            .output_init_std = output_init_std(config)}) {}

}  // namespace bevatron
