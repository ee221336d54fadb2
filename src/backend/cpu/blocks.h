#pragma once

#include <cstdint>

#include "base/random.h"
#include "tensor/tensor.h"

// The views of memory that the CPU's kernels take.

namespace bevatron::cpu {

inline constexpr int64_t kLineBytes = 64;
inline constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

/// Rows of a product that share one pass over a panel.
inline constexpr int64_t kStripeRows = 6;
/// Spare floats after each packed stripe.
inline constexpr int64_t kStripePadding = 2;

/// A row-major block of floats.
struct Block {
  const float* data = nullptr;
  int64_t stride = 0;

  const float* row(int64_t index) const { return data + index * stride; }
  Block from(int64_t first_row, int64_t col = 0) const { return {row(first_row) + col, stride}; }
};

/// A Block that may be written.
struct Tile {
  float* data = nullptr;
  int64_t stride = 0;

  float* row(int64_t index) const { return data + index * stride; }
  Tile from(int64_t first_row, int64_t col = 0) const { return {row(first_row) + col, stride}; }
  operator Block() const { return {data, stride}; }  // NOLINT(google-explicit-constructor)
};

/// The left operand of a product: element (i, k) is at
/// (i / kStripeRows) * stripe_stride + (i % kStripeRows) * row_stride + k * depth_stride.
struct Stripes {
  const float* data = nullptr;
  int64_t stripe_stride = 0;
  int64_t row_stride = 0;
  int64_t depth_stride = 0;

  static Stripes of(Block block) {
    return {block.data, kStripeRows * block.stride, block.stride, 1};
  }
  static Stripes of_transposed(Block block) { return {block.data, kStripeRows, 1, block.stride}; }
};

/// The right operand: element (k, j) is at (j / w) * panel_stride + k * w + j % w, for the target's
/// panel width w. Columns are padded with zeros to a whole vector.
struct Panels {
  const float* data = nullptr;
  int64_t panel_stride = 0;
  int64_t depth_stride = 0;  ///< In place of k's factor w, for a matrix that was never packed.
};

/// The dropout of one row, from element `first` of its stream on. Threshold 0 keeps everything.
struct RowDropout {
  RandomKey key;
  uint32_t first = 0;
  uint32_t threshold = 0;
  float keep_scale = 1;
};

}  // namespace bevatron::cpu
