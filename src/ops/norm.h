#pragma once

#include "ops/op.h"
#include "ops/options.h"

namespace bevatron {

/// Norms each run of gain.count() columns by itself: a whole row, or each head of one.
struct Normalize {
  NormOptions options;
  Tensor x;
  Tensor gain;
  Tensor bias;  ///< Optional.
  Tensor out;

  auto operands() { return std::tie(x, gain, bias, out); }
  OpCost cost() const { return pass_over("norm", x, out); }
  void reference() const;
  static Check check();
};

struct NormBackward {
  NormOptions options;
  Tensor x;
  Tensor gain;
  Tensor out_grad;
  Tensor addend;  ///< Optional: the gradient that x already has from the residual path.
  Tensor x_grad;  ///< It may be `out_grad` itself.
  GradientSink gain_grad;
  GradientSink bias_grad;
  GradientSink addend_sum;  ///< Optional, with one run to a row: the addend's SumRows, to the bit.
  /// Optional: Normalize's result again, to the bit. It may be `out_grad` if `x_grad` is not.
  Tensor out;
  Tensor bias;  ///< Optional, for `out`.

  auto operands() {
    return std::tie(x, gain, out_grad, addend, x_grad, gain_grad, bias_grad, addend_sum, out, bias);
  }
  OpCost cost() const { return pass_over("norm, backward", x, out_grad, addend, x_grad, out); }
  void reference() const;
};

}  // namespace bevatron
