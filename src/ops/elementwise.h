#pragma once

#include "ops/op.h"

namespace bevatron {

/// Any element type for the value 0.
struct Fill {
  Tensor out;
  float value = 0;

  auto operands() { return std::tie(out); }
  OpCost cost() const { return pass_over("fill", out); }
  void reference() const;
  static Check check();
};

/// Normal values that depend only on the key and on their place, (first_row + r, first_col + c).
struct FillNormal {
  Tensor out;
  RandomKey key;
  double deviation = 0;
  int64_t first_row = 0;
  int64_t first_col = 0;

  auto operands() { return std::tie(out); }
  OpCost cost() const { return pass_over("fill", out); }
  void reference() const;
};

struct Copy {
  Tensor from;
  Tensor to;

  auto operands() { return std::tie(from, to); }
  OpCost cost() const { return pass_over("copy", from, to); }
  void reference() const;
};

/// out = residual + scale dropout(x + bias). Only x and out are needed, and out may be x or the
/// residual.
struct DropoutAdd {
  Tensor x;
  Tensor bias;
  Tensor residual;
  Dropout dropout;
  Tensor out;
  float scale = 1;
  int64_t first_col = 0;  ///< The place of x's first column among those that dropout draws for.
  GradientSink out_sum;   ///< Optional: the sum of out's rows, before they are rounded.

  auto operands() { return std::tie(x, bias, residual, dropout, out, out_sum); }
  OpCost cost() const { return pass_over("dropout, add", x, residual, out); }
  void reference() const;
  static Check check();
};

struct SumRows {
  Tensor x;
  GradientSink out;

  auto operands() { return std::tie(x, out); }
  OpCost cost() const { return pass_over("bias gradient", x); }
  void reference() const;
  static Check check();
};

}  // namespace bevatron
