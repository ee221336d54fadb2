#pragma once

#include <bit>

#include "ops/op.h"

namespace bevatron {

/// out = x * scale, saturating
struct Quantize {
  Tensor x;
  Tensor scale;  ///< fp32 [1]
  Tensor out;    ///< Optional, as the scale is if `x` is only measured.
  Tensor amax;   ///< Optional fp32 [1]. It becomes max(amax, |x|), with NaN counted as infinity.
  Tensor transposed;  ///< Optional: the transpose of what `out` gets, or would get.

  auto operands() { return std::tie(x, scale, out, amax, transposed); }
  OpCost cost() const { return pass_over("fp8 cast", x, out, transposed); }
  void reference() const;
  static Check check();
};

/// out = round(x * s) / s, where round is to `format`. Each block has its own s: the largest power
/// of two, up to 2^kMaxShift, with which its finite values stay in the format's range. Other values
/// are copied. So any wider type holds the results exactly, and `out` may be `x`.
struct RoundToFp8 {
  static constexpr int kMaxShift = 120;
  /// Kernels measure a block in strips of at most so many rows.
  static constexpr int64_t kStripRows = 32;

  Tensor x;
  Tensor out;
  DType format = DType::e4m3;
  Shape block;  ///< Those at the far edges are cut short.

  /// The s of a block. Both formats end at 1.75 times a power of two.
  static constexpr float scale_for(float largest, DType format) {
    const auto bits = std::bit_cast<int32_t>(largest);
    const int shift =
        (format == DType::e4m3 ? 8 : 15) - ((bits >> 23) - 127) - ((bits & 0x7FFFFF) > 0x600000);
    return std::bit_cast<float>((127 + (shift < kMaxShift ? shift : kMaxShift)) << 23);
  }
  Shape blocks() const {
    return {(x.rows() + block.rows - 1) / block.rows, (x.cols() + block.cols - 1) / block.cols};
  }
  int64_t strips_per_block() const { return (block.rows + kStripRows - 1) / kStripRows; }

  auto operands() { return std::tie(x, out); }
  OpCost cost() const { return pass_over("fp8 rounding", x, x, out); }
  void reference() const;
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
