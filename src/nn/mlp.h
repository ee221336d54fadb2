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

  /// For each token of a forward pass.
  int64_t multiplications() const {
    return ((is_gated(activation) ? 2 : 1) * (inputs > 0 ? inputs : hidden) + hidden) * width;
  }
};

/// The feed-forward branch: dropout(down(activation(up(x)))).
class Mlp {
 public:
  Mlp(const LayerContext& context, const std::string& prefix, const MlpConfig& config);

  Branch operator()(const Pass& pass, const Var& x) const {
    return {down_, pass, activate(pass, up_(pass, x))};
  }

 private:
  /// Its output is replayed rather than saved, unless cheap values are kept.
  Var activate(const Pass& pass, const Var& x) const;

  Backend& backend_;
  bool replays_;
  Activation activation_;
  ColumnParallelLinear up_;
  RowParallelLinear down_;
};

}  // namespace bevatron
