#pragma once

#include "models/gpt/config.h"
#include "nn/mlp.h"
#include "nn/norm.h"
#include "nn/self_attention.h"

namespace bevatron {

/// One pre-norm transformer layer.
class GptBlock {
 public:
  GptBlock(const LayerContext& context, const GptConfig& config, const std::string& prefix,
           bool recompute_attention);

  /// [tokens, hidden] to [tokens, hidden]
  Var operator()(const Pass& pass, const Var& x) const {
    const Var h = attention_(pass, attention_norm_(pass, x), /*residual=*/x);
    return mlp_(pass, mlp_norm_(pass, h), /*residual=*/h);
  }

 private:
  Norm attention_norm_;
  SelfAttention attention_;
  Norm mlp_norm_;
  Mlp mlp_;
};

}  // namespace bevatron
