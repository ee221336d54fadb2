#include "models/decoder/block.h"

#include <cmath>

namespace bevatron {

LayerSpec layer_spec(const ModelSpec& model, int64_t index) {
  // Two branches per layer add to the residual stream, whose variance should not grow with depth.
  const double output_init_std =
      model.init_std / std::sqrt(2.0 * static_cast<double>(model.layers));
  return {.norm = model.norm,
          .attention = {.hidden = model.hidden,
                        .heads = model.heads,
                        .kv_groups = model.kv_groups,
                        .head_size = model.head_size,
                        .qkv_bias = model.qkv_bias,
                        .output_bias = model.linear_bias,
                        .rotary_interleaved = model.rotary.interleaved,
                        .weight_dropout = model.attention_dropout,
                        .output_dropout = model.hidden_dropout,
                        .init_std = model.init_std,
                        .output_init_std = output_init_std,
                        .head_norm = model.qk_norm ? std::optional(model.norm) : std::nullopt},
          .mlp = {.hidden = model.hidden,
                  .width = model.ffn_hidden,
                  .activation = model.activation,
                  .bias = model.linear_bias,
                  .dropout = model.hidden_dropout,
                  .init_std = model.init_std,
                  .output_init_std = output_init_std},
          .reads_neighbours = model.retro && has_cross_attention(index, model.layers)};
}

DecoderBlock::DecoderBlock(const LayerContext& context, const std::string& prefix,
                           const LayerSpec& spec)
    : attention_norm_(context, prefix + "attention_norm", spec.attention.hidden, spec.norm),
      attention_(context, prefix + "attention.", spec.attention),
      mlp_norm_(context, prefix + "mlp_norm", spec.mlp.hidden, spec.norm),
      mlp_(context, prefix + "mlp.", spec.mlp) {}

}  // namespace bevatron
