#pragma once

#include "ops/op.h"

namespace bevatron {

/// out = x * scale, saturating
struct Quantize {
  Tensor x;
  Tensor scale;  ///< fp32 [1]
  Tensor out;
  Tensor amax;  ///< Optional fp32 [1]. It becomes max(amax, |x|), with NaN counted as infinity.

  auto operands() { return std::tie(x, scale, out, amax); }
  OpCost cost() const { return pass_over("fp8 cast", x, out); }
  void reference() const;
  static Check check();
};

/// Delayed scaling for a list of 8-bit casts; all tensors are fp32 with a row per cast. A cast
/// whose `amax` is not negative pushes it onto the front of its history and gets the scale
/// limit / (the newest or the largest entry), unless that entry is zero or not finite.
struct ScaleUpdate {
  Tensor amax;
  Tensor history;
  Tensor scales;
  float limit = 0;
  bool use_largest = false;

  auto operands() { return std::tie(amax, history, scales); }
  OpCost cost() const { return pass_over("fp8 scales", history); }
  void reference() const;
};

}  // namespace bevatron
