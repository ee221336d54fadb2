#pragma once

#include "ops/op.h"
#include "ops/options.h"

namespace bevatron {

struct Activate {
  Activation kind;
  Tensor x;
  Tensor out;
  Tensor factor;      ///< Optional, for a kind that is not gated: it multiplies the result.
  GateLimits limits;  ///< Only with a gated kind or a factor.
  Tensor row_scales;  ///< Optional fp32 [rows]: they multiply the result too.

  /// The same op, with a gated kind's `up` as the factor.
  Activate without_gated_kind() const;

  auto operands() { return std::tie(x, out, factor, row_scales); }
  OpCost cost() const { return pass_over("activation", x, out, factor); }
  void reference() const;
  static Check check();
};

struct ActivateBackward {
  Activation kind;
  Tensor x;
  Tensor out_grad;
  Tensor x_grad;  ///< It may be `x` itself.
  Tensor factor;  ///< These two come together.
  Tensor factor_grad;
  GateLimits limits;
  Tensor row_scales;  ///< So do these two.
  Tensor row_scales_grad;
  Tensor out;  ///< Optional: Activate's result again, to the bit. It may be `out_grad` itself.
  /// Optional: the sums of the rows of the two gradients, before those are rounded.
  GradientSink x_grad_sum;
  GradientSink factor_grad_sum;

  ActivateBackward without_gated_kind() const;

  auto operands() {
    return std::tie(x, out_grad, x_grad, factor, factor_grad, row_scales, row_scales_grad, out,
                    x_grad_sum, factor_grad_sum);
  }
  OpCost cost() const {
    return pass_over("activation, backward", x, out_grad, x_grad, factor, factor_grad, out);
  }
  void reference() const;
};

}  // namespace bevatron
