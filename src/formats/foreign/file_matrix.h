#pragma once

#include <memory>
#include <vector>

#include "checkpoint/rectangles.h"

// Matrices that stay in their files until a part of them is needed.

namespace bevatron {

struct PackedMatrix;

struct FileMatrix {
  std::shared_ptr<const Path> file;
  int64_t offset = 0;  ///< In bytes; the strides count elements.
  DType dtype = DType::f32;
  Shape shape;
  int64_t row_stride = 0;
  int64_t col_stride = 1;
  /// If it is set, the members above describe a part of its values in fp32, not of the file.
  std::shared_ptr<const PackedMatrix> packed;

  static FileMatrix widening(const PackedMatrix& matrix);
  /// The type that holds it well enough, which for a quantized one is bf16.
  DType natural_dtype() const { return packed ? DType::bf16 : dtype; }
  FileMatrix slice(const Rectangle& part) const;
  FileMatrix transposed() const;
  bool operator==(const FileMatrix&) const = default;
};

/// A matrix whose rectangles lie in different places.
class TiledMatrix {
 public:
  explicit TiledMatrix(Shape shape) : shape_(shape) {}
  explicit TiledMatrix(const FileMatrix& whole) : shape_(whole.shape), tiles_{{0, 0, whole}} {}

  Shape shape() const { return shape_; }
  /// The tiles' type, or fp32 if they differ.
  DType dtype() const;
  /// Whether the tiles hold every element exactly once.
  bool complete() const;

  /// Adds the tiles of `part`, with its corner at (row, col).
  void place(int64_t row, int64_t col, const TiledMatrix& part);
  TiledMatrix slice(const Rectangle& part) const;
  TiledMatrix transposed() const;
  /// The even rows for a `parity` of 0, and the odd ones for 1.
  TiledMatrix alternate_rows(int64_t parity) const;
  /// Where its tiles lie.
  std::vector<FileMatrix> parts() const;

  /// Fills `into` from the rectangle of its shape at (row, col), converting the element type.
  void read(int64_t row, int64_t col, const Tensor& into) const;
  bool same_values(const TiledMatrix& other) const;

 private:
  struct Tile {
    int64_t row;
    int64_t col;
    FileMatrix matrix;

    Rectangle area() const { return {row, col, matrix.shape}; }
    bool operator==(const Tile&) const = default;
  };

  Shape shape_;
  std::vector<Tile> tiles_;
};

/// Copies `from`, of shape [a, b], to `to`, of shape [b, a] and the same type.
void transpose_on_host(const Tensor& from, const Tensor& to);

}  // namespace bevatron
