#pragma once

#include "backend/cpu/team.h"

namespace bevatron::cpu {

/// `total` items in `count` nearly equal parts, each a multiple of `unit` but for the last.
struct Division {
  int64_t total;
  int64_t unit;
  int64_t count;

  static Division into_at_most(int64_t total, int64_t unit, int64_t limit) {
    return {total, unit, ceil_div(ceil_div(total, unit), std::max<int64_t>(limit / unit, 1))};
  }
  int64_t units() const { return ceil_div(total, unit); }
  int64_t start(int64_t part) const { return std::min(total, units() * part / count * unit); }
  int64_t size(int64_t part) const { return start(part + 1) - start(part); }
  int64_t largest() const { return ceil_div(units(), count) * unit; }
};

/// Rows widened at a time: few enough to stay in the first-level cache, and whole vectors when
/// they become columns.
inline constexpr int64_t kWidenedRows = 16;

/// How the operands of a product reach its kernel: as floats, or as they are, in pairs of bf16.
/// Either takes a float's room, which is called a word here.
class OperandForm {
 public:
  OperandForm() = default;
  /// Pairs, if the kernels take them and all `operands` are bf16.
  template <class... Tensors>
  explicit OperandForm(const Kernels& kernels, const Tensors&... operands)
      : paired_(kernels.product.takes_pairs && (... && (operands.dtype() == DType::bf16))) {}

  bool paired() const { return paired_; }
  int64_t per_word() const { return paired_ ? 2 : 1; }
  int64_t words(int64_t depth) const { return paired_ ? (depth + 1) / 2 : depth; }

  /// A rectangle [rows, depth] as [rows, words]: in place where it can be, else in `buffer`.
  Block read_along(Worker& worker, const Tensor& source, int64_t row, int64_t col, Shape shape,
                   float* buffer) const;
  /// The same for [depth, cols] as [words, cols].
  Block read_down(Worker& worker, const Tensor& source, int64_t row, int64_t col, Shape shape,
                  float* buffer) const;

 private:
  bool paired_ = false;
};

/// Scratch that holds the right operand of a product, up to `capacity` [depth, cols]. Narrow
/// elements take their form on the way in.
class PanelBuffer {
 public:
  PanelBuffer(Worker& worker, Shape capacity, OperandForm form = {});

  /// Packs the `shape` rectangle at (row, col) of `source`.
  Panels pack(const Tensor& source, int64_t row, int64_t col, Shape shape);
  /// Packs the transpose of that rectangle.
  Panels pack_transposed(const Tensor& source, int64_t row, int64_t col, Shape shape);

 private:
  Worker& worker_;
  OperandForm form_;
  int64_t width_;
  float* panels_;
  float* widened_;
};

/// A rectangle of `source` for multiply_in_place. One that is neither fp32 nor bf16 is widened into
/// `buffer`.
inline UnpackedRows unpacked_rows(const Worker& worker, const Tensor& source, int64_t row,
                                  int64_t col, Shape shape, float* buffer) {
  if (source.dtype() == DType::bf16)
    return {source.address(row, col), source.row_stride() * size_of(DType::bf16), 0, true};
  const Block block = worker.read(source, row, col, shape, buffer);
  return {reinterpret_cast<const std::byte*>(block.data), block.stride * size_of(DType::f32)};
}

/// Panels from depth `first_k` on.
inline Panels skip_depth(const Kernels& kernels, Panels panels, int64_t first_k) {
  return {panels.data + first_k * kernels.product.panel_width, panels.panel_stride};
}

}  // namespace bevatron::cpu
