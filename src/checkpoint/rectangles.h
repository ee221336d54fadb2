#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "tensor/piece.h"

// The geometry that all formats share: parts of logical tensors, and runs of rows.

namespace bevatron {

/// No size or offset in a file may exceed this, so that sums of a few of them cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

/// Tensors pass through memory in runs of rows of about this size, which stay in a core's cache.
inline constexpr int64_t kRunBytes = 512 << 10;

struct Rectangle {
  int64_t row = 0;
  int64_t col = 0;
  Shape shape;

  int64_t row_end() const { return row + shape.rows; }
  int64_t col_end() const { return col + shape.cols; }
  bool inside(Shape whole) const;
};

inline Rectangle area_of(const TensorPiece& piece) {
  return {piece.row, piece.col, piece.values.shape()};
}

/// Nothing if the two share no element.
std::optional<Rectangle> overlap(const Rectangle& a, const Rectangle& b);
/// Whether `parts` hold every element of `whole` exactly once.
bool covers_once(std::vector<Rectangle> parts, Shape whole);
/// The view of `part` in `values`, which hold `area`.
Tensor view_of(const Tensor& values, const Rectangle& area, const Rectangle& part);

/// How many rows fit in `bytes`; at least one.
int64_t rows_per_run(Shape shape, DType dtype, int64_t bytes = kRunBytes);
/// The product of `dims`, or nothing if one is negative or they reach past kMaxElements.
std::optional<int64_t> element_count(std::span<const int64_t> dims);

/// A weight of any rank as a matrix: a convolution has a row for each output channel, and an
/// embedding may have a leading dimension of 1. Nothing for other arrays of over two dimensions.
std::optional<Shape> weight_shape(std::span<const int64_t> dims);

/// "[768, 3072]", or "[768]" for one column.
std::string format_shape(Shape shape);

/// Whether the tensor, or the one that it is an optimizer's state for, has a row for each token id.
bool has_vocabulary_rows(std::string_view name);

/// The tensor `name` of a checkpoint. If it is absent or has another shape, an error names it.
StoredTensor expect_tensor(const Checkpoint& checkpoint, std::string_view name, Shape shape);
/// The checks that Checkpoint::read promises.
void check_request(const Checkpoint& checkpoint, const TensorPiece& wanted);

/// Memory that is reused for one run of rows after another.
class RunBuffer {
 public:
  /// Valid until the next call.
  Tensor take(DType dtype, Shape shape);

 private:
  Tensor bytes_;
};

}  // namespace bevatron
