#include "tensor/tensor.h"

#include <utility>

namespace bevatron {

Tensor::Tensor(std::shared_ptr<void> storage, void* data, DType dtype, Shape shape)
    : storage_(std::move(storage)),
      data_(static_cast<std::byte*>(data)),
      dtype_(dtype),
      shape_(shape),
      row_stride_(shape.cols) {
  require(shape.rows >= 0 && shape.cols >= 0, "negative tensor size");
}

Tensor Tensor::on_host(DType dtype, Shape shape) {
  const std::shared_ptr<std::byte[]> storage(new std::byte[shape.count() * size_of(dtype)]);
  return {storage, storage.get(), dtype, shape};
}

std::span<std::byte> Tensor::bytes() const {
  require(contiguous(), "strided tensor read as one span");
  return {data_, static_cast<size_t>(byte_count())};
}

Tensor Tensor::slice_rows(int64_t first, int64_t length) const {
  require(first >= 0 && length >= 0 && first + length <= rows(), "row slice out of range");
  Tensor view = *this;
  view.data_ = address(first);
  view.shape_.rows = length;
  return view;
}

Tensor Tensor::slice_cols(int64_t first, int64_t length) const {
  require(first >= 0 && length >= 0 && first + length <= cols(), "column slice out of range");
  Tensor view = *this;
  view.data_ = address(0, first);
  view.shape_.cols = length;
  return view;
}

Tensor Tensor::reshape(Shape shape) const {
  require(contiguous() && shape.count() == count(), "reshape needs the same contiguous elements");
  return {storage_, data_, dtype_, shape};
}

}  // namespace bevatron
