#pragma once

#include "ops/op.h"
#include "ops/options.h"

namespace bevatron {

struct Activate {
  Activation kind;
  Tensor x;
  Tensor out;

  auto operands() { return std::tie(x, out); }
  OpCost cost() const { return pass_over("activation", x, out); }
  void reference() const;
  static Check check();
};

struct ActivateBackward {
  Activation kind;
  Tensor x;
  Tensor out_grad;
  Tensor x_grad;

  auto operands() { return std::tie(x, out_grad, x_grad); }
  OpCost cost() const { return pass_over("activation, backward", x, out_grad, x_grad); }
  void reference() const;
};

}  // namespace bevatron
