#pragma once

#include "ops/op.h"

namespace bevatron {

/// out = a b / (a_scale b_scale) + bias + addend, with a as [m, k] and b as [k, n] once transposed.
struct Matmul {
  Tensor a;
  Tensor b;
  Tensor out;
  bool transpose_a = false;
  bool transpose_b = false;
  Tensor bias;     ///< Optional [n].
  Tensor addend;   ///< Optional [m, n] of out's type; it may be `out` itself.
  Tensor a_scale;  ///< fp32 [1], with 8-bit operands only.
  Tensor b_scale;

  int64_t depth() const { return transpose_a ? a.rows() : a.cols(); }

  auto operands() { return std::tie(a, b, out, bias, addend, a_scale, b_scale); }
  OpCost cost() const;
  void reference() const;
  static Check check();
};

}  // namespace bevatron
