#pragma once

#include "ops/op.h"

namespace bevatron {

/// out[r] = the sum over c of a[r, c] b[r, c] gain[c]
struct DotRows {
  Tensor a;
  Tensor b;
  Tensor gain;  ///< Optional.
  Tensor out;   ///< fp32 [rows], which may be strided.

  auto operands() { return std::tie(a, b, gain, out); }
  OpCost cost() const { return pass_over("dot of rows", a, b); }
  void reference() const;
  static Check check();
};

/// The factor 1 / sqrt(squares / width + epsilon) of each row: an RMS norm over `width` channels,
/// of which an op may see only some. Without `squares` the factor is 1.
struct RowNorm {
  Tensor squares;  ///< fp32 [rows], which may be strided.
  int64_t width = 1;
  double epsilon = 0;

  auto operands() { return std::tie(squares); }
};

/// out = x * (the row's factor) * gain + addend
struct ChannelScale {
  Tensor x;
  Tensor gain;  ///< [cols]
  RowNorm norm;
  Tensor addend;  ///< Optional.
  Tensor out;     ///< It may be `x` itself.

  auto operands() { return std::tie(x, gain, norm, addend, out); }
  OpCost cost() const { return pass_over("channel scale", x, addend, out); }
  void reference() const;
};

/// With f the row's factor: x_grad = f (gain out_grad - x f^2 dots / width), and gain_grad is the
/// sum over the rows of out_grad x f.
struct ChannelScaleBackward {
  Tensor x;
  Tensor gain;
  RowNorm norm;
  Tensor out_grad;
  /// Like norm.squares, and absent with them: the sum over all channels of x out_grad gain.
  Tensor dots;
  Tensor x_grad;  ///< It may be `out_grad` itself.
  GradientSink gain_grad;

  auto operands() { return std::tie(x, gain, norm, out_grad, dots, x_grad, gain_grad); }
  OpCost cost() const { return pass_over("channel scale, backward", x, out_grad, x_grad); }
  void reference() const;
};

}  // namespace bevatron
