#pragma once

#include "models/execution.h"
#include "models/spec.h"
#include "nn/delta_net.h"
#include "nn/experts/mixture.h"
#include "nn/latent_attention.h"
#include "nn/residual.h"
#include "nn/self_attention.h"

namespace bevatron {

/// All that one layer of a decoder is.
struct LayerSpec {
  ResidualConfig residual;  ///< Around each of the two branches.
  AttentionConfig attention;
  std::optional<LatentConfig> latent;       ///< With it, attention is latent.
  std::optional<DeltaNetConfig> delta_net;  ///< It takes the place of attention.
  MlpConfig mlp;
  std::optional<MixtureConfig> mixture;  ///< It takes the place of the MLP.
  bool parallel = false;                 ///< The MLP reads the layer's input, as attention does.
  bool reads_neighbours = false;         ///< Retro's cross-attention comes between the two.
  bool recompute_feed_forward = false;

  int64_t multiplications(int64_t keys) const {
    const int64_t attending =
        latent ? latent->multiplications(attention, keys) : attention.multiplications(keys);
    return (delta_net ? delta_net->multiplications() : attending) +
           (mixture ? mixture->multiplications() : mlp.multiplications());
  }
};

/// The one place where a model's options become those of its layers.
LayerSpec layer_spec(const ModelSpec& model, int64_t index);
/// With the ways in which it is run.
LayerSpec layer_spec(const ModelSpec& model, const ExecutionConfig& execution, int64_t index);

/// One transformer layer: a branch that mixes tokens, and a feed-forward one.
class DecoderBlock {
 public:
  using Layer = std::function<Branch(const Pass&, const Var&)>;
  using Insert = std::function<Var(const Var&)>;

  DecoderBlock(const LayerContext& context, const std::string& prefix, const LayerSpec& spec);

  /// [tokens, hidden] to [tokens, hidden]
  Var operator()(const Pass& pass, Var x, const Insert& cross_attention = {}) const {
    Var h = around_mixer_.add(x, mixer_(pass, around_mixer_.input(pass, x)));
    if (cross_attention) h = cross_attention(h);
    if (!parallel_) x = h;
    return around_mlp_.add(h, mlp_(pass, around_mlp_.input(pass, x)));
  }

 private:
  bool parallel_;
  Residual around_mixer_;
  Layer mixer_;
  Residual around_mlp_;
  Layer mlp_;
};

}  // namespace bevatron
