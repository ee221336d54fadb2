#include "models/vision/tower.h"

#include <cmath>

namespace bevatron {
namespace {

double output_init_std(const TowerConfig& config, double init_std) {
  return init_std / std::sqrt(2.0 * static_cast<double>(config.layers));
}

std::optional<ScaledResidual> make_scale(const LayerContext& context, const TowerConfig& config,
                                         const std::string& name) {
  if (!config.layer_scale) return std::nullopt;
  return ScaledResidual(context, name, config.hidden);
}

}  // namespace

TowerBlock::TowerBlock(const LayerContext& context, const TowerConfig& config,
                       const std::string& prefix, double init_std)
    : attention_norm_(context, prefix + "attention_norm", config.hidden, config.norm),
      attention_(context, prefix + "attention.",
                 {.hidden = config.hidden,
                  .heads = config.heads,
                  .kv_groups = config.heads,
                  .head_size = config.head_size,
                  .qkv_bias = config.qkv_bias,
                  .init_std = init_std,
                  .output_init_std = output_init_std(config, init_std),
                  .causal = false,
                  .qk_norm = config.qk_norm ? std::optional(QueryKeyNormConfig{config.norm, true})
                                            : std::nullopt}),
      attention_scale_(make_scale(context, config, prefix + "attention_scale")),
      mlp_norm_(context, prefix + "mlp_norm", config.hidden, config.norm),
      mlp_(context, prefix + "mlp.",
           {.hidden = config.hidden,
            .width = config.ffn_hidden,
            .activation = config.activation,
            .init_std = init_std,
            .output_init_std = output_init_std(config, init_std)}),
      mlp_scale_(make_scale(context, config, prefix + "mlp_scale")) {}

Tower::Tower(const LayerContext& context, const TowerConfig& config, double init_std,
             bool recompute)
    : backend_(context.backend),
      config_(config),
      recompute_(recompute),
      embedding_(context, config, init_std) {
  const std::string prefix(kTowerPrefix);
  if (config.input_norm) {
    input_norm_.emplace(context, prefix + "input_norm", config.hidden, config.norm);
  }
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    blocks_.emplace_back(context, config, fmt::format("{}layers.{}.", prefix, layer), init_std);
  }
  if (config.final_norm) {
    final_norm_.emplace(context, prefix + "final_norm", config.hidden, config.norm);
  }
}

Var Tower::run_block(const Pass& pass, const TowerBlock& block, const Var& x) const {
  if (!recompute_ || !pass.tape->recording()) return block(pass, x);
  return recompute(*pass.tape, backend_, x, x.save(), [pass, &block](Tape& tape, const Var& h) {
    Pass inner = pass;
    inner.tape = &tape;
    return block(inner, h);
  });
}

Var Tower::operator()(Tape& tape, const Var& patches) const {
  std::vector<int32_t> offsets;
  for (int64_t tile = 0; tile <= patches.value.rows() / config_.patches(); ++tile) {
    offsets.push_back(static_cast<int32_t>(tile * config_.tokens()));
  }
  const Pass pass{.tape = &tape, .segment_offsets = upload(backend_, offsets)};

  Var x = embedding_(pass, patches);
  if (input_norm_) x = (*input_norm_)(pass, x);
  for (int64_t layer = 0; layer < config_.used_layers(); ++layer) {
    x = run_block(pass, blocks_[layer], x);
  }
  return final_norm_ && config_.feature_layer == 0 ? (*final_norm_)(pass, x) : x;
}

}  // namespace bevatron
