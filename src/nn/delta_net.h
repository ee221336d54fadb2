#pragma once

#include <string>
#include <vector>

#include "nn/linear.h"
#include "nn/mixer_options.h"
#include "nn/norm.h"

namespace bevatron {

struct DeltaNetConfig {
  int64_t hidden = 0;
  DeltaNetShape shape;
  NormOptions norm;  ///< Of each head's output.
  double output_dropout = 0;
  double init_std = 0;
  double output_init_std = 0;
  bool recompute_core = false;    ///< Compute the heads' outputs again rather than save them.
  bool recompute_output = false;  ///< Replay their normed and gated form, whatever that costs.

  int64_t key_width() const { return shape.key_heads * shape.key_size; }
  int64_t value_width() const { return shape.value_heads * shape.value_size; }

  /// For each token of a forward pass, as Megatron counts them.
  int64_t multiplications() const {
    const int64_t convolved = 2 * key_width() + value_width();
    return (hidden + shape.conv_width) * convolved +
           2 * hidden * (value_width() + shape.value_heads) + 4 * shape.key_size * value_width();
  }
};

/// A gated DeltaNet branch: dropout(output(norm(delta_rule(conv(query, key, value), beta, alpha)) *
/// silu(gate))). What it remembers of earlier tokens has a fixed size. The ranks share out the key
/// heads evenly, and context-parallel ranks trade their tokens for shares of those.
class DeltaNet {
 public:
  DeltaNet(const LayerContext& context, const std::string& prefix, const DeltaNetConfig& config);

  Branch operator()(const Pass& pass, const Var& x) const {
    return {output_, pass, mix(pass, input_(pass, x))};
  }

 private:
  class Core;

  /// From [tokens, queries | keys | values | gates | betas | alphas] of this rank's heads.
  Var mix(const Pass& pass, const Var& projected) const;
  Var mix_traded(const Pass& pass, const Var& projected) const;
  /// Those six groups of columns.
  std::vector<Tensor> parts_of(const Tensor& projected) const;

  const LayerContext& context_;
  DeltaNetConfig config_;
  int64_t key_width_;  ///< These three are this rank's.
  int64_t value_width_;
  int64_t heads_;
  ColumnParallelLinear input_;
  Param& conv_;
  Param& log_rate_;
  Param& alpha_bias_;
  Norm norm_;
  RowParallelLinear output_;
};

}  // namespace bevatron
