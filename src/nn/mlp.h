#pragma once

#include <string>

#include "nn/linear.h"

namespace bevatron {

struct MlpConfig {
  int64_t hidden = 0;
  int64_t width = 0;
  Activation activation = Activation::gelu_tanh;
  bool bias = true;
  double dropout = 0;
  double init_std = 0;
  double output_init_std = 0;
  int64_t inputs = 0;  ///< The input's width, where it is not `hidden`.
  GateLimits limits;

  std::vector<Segment> up_outputs() const;
  /// For each token of a forward pass.
  int64_t multiplications() const {
    return ((is_gated(activation) ? 2 : 1) * (inputs > 0 ? inputs : hidden) + hidden) * width;
  }
};

/// The Activate op; the fp32 `row_scales` may be an empty Var. Its output is replayed rather than
/// saved, unless cheap values are kept. If `x` is a `source`'s output that nothing else reads, the
/// backward node overwrites it, and finds the gradient of that layer's bias.
Var activate(const LayerContext& context, const Pass& pass, Activation kind, const Var& x,
             const GateLimits& limits = {}, const Var& row_scales = {},
             const ColumnParallelLinear* source = nullptr);

/// The feed-forward branch: dropout(down(activation(up(x)))).
class Mlp {
 public:
  Mlp(const LayerContext& context, const std::string& prefix, const MlpConfig& config);

  Branch operator()(const Pass& pass, const Var& x) const {
    const Var inner = up_(pass, x, /*finds_bias_gradient=*/false);
    return {down_, pass,
            activate(context_, pass, config_.activation, inner, config_.limits, {}, &up_)};
  }

 private:
  const LayerContext& context_;
  MlpConfig config_;
  ColumnParallelLinear up_;
  RowParallelLinear down_;
};

}  // namespace bevatron
