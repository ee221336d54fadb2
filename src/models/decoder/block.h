#pragma once

#include "models/spec.h"
#include "nn/mlp.h"
#include "nn/norm.h"
#include "nn/self_attention.h"

namespace bevatron {

AttentionConfig attention_config(const ModelSpec& config, bool recompute_attention,
                                 bool causal = true);

/// One pre-norm transformer layer.
class DecoderBlock {
 public:
  DecoderBlock(const LayerContext& context, const ModelSpec& config, const std::string& prefix,
               bool recompute_attention, bool causal = true);

  /// [tokens, hidden] to [tokens, hidden]
  Var operator()(const Pass& pass, const Var& x) const {
    return feed_forward(pass, attend(pass, x));
  }

  Var attend(const Pass& pass, const Var& x) const {
    return attention_(pass, attention_norm_(pass, x), /*residual=*/x);
  }
  Var feed_forward(const Pass& pass, const Var& x) const {
    return mlp_(pass, mlp_norm_(pass, x), /*residual=*/x);
  }

 private:
  Norm attention_norm_;
  SelfAttention attention_;
  Norm mlp_norm_;
  Mlp mlp_;
};

}  // namespace bevatron
