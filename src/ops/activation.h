#pragma once

#include "ops/op.h"
#include "ops/options.h"

namespace bevatron {

struct Activate {
  Activation kind;
  Tensor x;
  Tensor out;
  Tensor factor;  ///< Optional, for a kind that is not gated: it multiplies the result.

  /// The same op, with a gated kind's `up` as the factor.
  Activate without_gated_kind() const;

  auto operands() { return std::tie(x, out, factor); }
  OpCost cost() const { return pass_over("activation", x, out, factor); }
  void reference() const;
  static Check check();
};

struct ActivateBackward {
  Activation kind;
  Tensor x;
  Tensor out_grad;
  Tensor x_grad;
  Tensor factor;  ///< These two come together.
  Tensor factor_grad;

  ActivateBackward without_gated_kind() const;

  auto operands() { return std::tie(x, out_grad, x_grad, factor, factor_grad); }
  OpCost cost() const {
    return pass_over("activation, backward", x, out_grad, x_grad, factor, factor_grad);
  }
  void reference() const;
};

}  // namespace bevatron
