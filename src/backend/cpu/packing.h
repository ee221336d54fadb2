#pragma once

#include "backend/cpu/team.h"

namespace bevatron::cpu {

/// Rows widened at a time: few enough to stay in the first-level cache, and whole vectors when
/// they become columns.
inline constexpr int64_t kWidenedRows = 16;

/// Scratch that holds the right operand of a product, up to `capacity` [depth, cols]. Narrow
/// elements are widened on the way in.
class PanelBuffer {
 public:
  PanelBuffer(Worker& worker, Shape capacity);

  /// Packs the `shape` rectangle at (row, col) of `source`.
  Panels pack(const Tensor& source, int64_t row, int64_t col, Shape shape);
  /// Packs the transpose of that rectangle.
  Panels pack_transposed(const Tensor& source, int64_t row, int64_t col, Shape shape);

 private:
  Worker& worker_;
  int64_t width_;
  float* panels_;
  float* widened_;
};

/// Panels from depth `first_k` on.
inline Panels skip_depth(const Kernels& kernels, Panels panels, int64_t first_k) {
  return {panels.data + first_k * kernels.product.panel_width, panels.panel_stride};
}

}  // namespace bevatron::cpu
