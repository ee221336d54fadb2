#pragma once

#include "models/spec.h"
#include "nn/mlp.h"
#include "nn/norm.h"
#include "nn/self_attention.h"

namespace bevatron {

/// All that one layer of a decoder is.
struct LayerSpec {
  NormOptions norm;
  AttentionConfig attention;
  MlpConfig mlp;
  bool reads_neighbours = false;  ///< Retro's cross-attention comes between the two.

  int64_t multiplications(int64_t keys) const {
    return attention.multiplications(keys) + mlp.multiplications();
  }
};

/// The one place where a model's options become those of its layers.
LayerSpec layer_spec(const ModelSpec& model, int64_t index);

/// One pre-norm transformer layer.
class DecoderBlock {
 public:
  using Insert = std::function<Var(const Var&)>;

  DecoderBlock(const LayerContext& context, const std::string& prefix, const LayerSpec& spec);

  /// [tokens, hidden] to [tokens, hidden]
  Var operator()(const Pass& pass, Var x, const Insert& cross_attention = {}) const {
    x = x + attention_(pass, attention_norm_(pass, x));
    if (cross_attention) x = cross_attention(x);
    return x + mlp_(pass, mlp_norm_(pass, x));
  }

 private:
  Norm attention_norm_;
  SelfAttention attention_;
  Norm mlp_norm_;
  Mlp mlp_;
};

}  // namespace bevatron
