#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/error.h"
#include "tensor/dtype.h"

namespace bevatron {

/// Activations are packed as [tokens, width] and weights are [out, in], so every tensor is a
/// matrix. A vector is one column.
struct Shape {
  int64_t rows = 0;
  int64_t cols = 1;

  int64_t count() const { return rows * cols; }
  bool operator==(const Shape&) const = default;
};

/// A typed, row-major view that shares ownership of its storage. Copies are views of the same
/// elements, and `const` protects the view, not the elements.
class Tensor {
 public:
  Tensor() = default;
  Tensor(std::shared_ptr<void> storage, void* data, DType dtype, Shape shape);

  /// Uninitialised memory from the host's heap. Training takes its tensors from a Backend.
  static Tensor on_host(DType dtype, Shape shape);

  /// Views host memory that the caller keeps alive.
  template <class T>
  static Tensor borrow(std::span<T> values) {
    return {nullptr, const_cast<std::remove_const_t<T>*>(values.data()), dtype_of<T>(),
            Shape{static_cast<int64_t>(values.size())}};
  }

  /// False for a default-constructed tensor, which stands for an absent optional operand.
  explicit operator bool() const { return row_stride_ >= 0; }

  DType dtype() const { return dtype_; }
  Shape shape() const { return shape_; }
  int64_t rows() const { return shape_.rows; }
  int64_t cols() const { return shape_.cols; }
  int64_t count() const { return shape_.count(); }
  int64_t byte_count() const { return count() * size_of(dtype_); }
  /// Elements from the start of one row to the start of the next.
  int64_t row_stride() const { return row_stride_; }
  bool contiguous() const { return row_stride_ == cols() || rows() <= 1; }

  std::byte* address(int64_t row = 0, int64_t col = 0) const {
    return data_ + (row * row_stride_ + col) * size_of(dtype_);
  }

  template <class T>
  T* data(int64_t row = 0) const {
    require(dtype_ == dtype_of<T>(), "tensor read as another type");
    return reinterpret_cast<T*>(address(row));
  }

  /// All elements of a contiguous tensor.
  template <class T>
  std::span<T> values() const {
    require(contiguous(), "strided tensor read as one span");
    return {data<T>(), static_cast<size_t>(count())};
  }
  std::span<std::byte> bytes() const;

  Tensor slice_rows(int64_t first, int64_t length) const;
  Tensor slice_cols(int64_t first, int64_t length) const;
  /// The same contiguous elements under another shape.
  Tensor reshape(Shape shape) const;
  Tensor flatten() const { return reshape({count()}); }

 private:
  std::shared_ptr<void> storage_;
  std::byte* data_ = nullptr;
  DType dtype_ = DType::f32;
  Shape shape_;
  int64_t row_stride_ = -1;
};

}  // namespace bevatron
