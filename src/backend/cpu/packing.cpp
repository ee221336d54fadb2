#include "backend/cpu/packing.h"

#include <cstring>

namespace bevatron::cpu {

Block OperandForm::read_along(Worker& worker, const Tensor& source, int64_t row, int64_t col,
                              Shape shape, float* buffer) const {
  if (!paired_) return worker.read(source, row, col, shape, buffer);
  const std::byte* start = source.address(row, col);
  if (shape.cols % 2 == 0 && source.row_stride() % 2 == 0 &&
      reinterpret_cast<uintptr_t>(start) % sizeof(float) == 0) {
    return {reinterpret_cast<const float*>(start), source.row_stride() / 2};
  }
  const int64_t stride = words(shape.cols);
  for (int64_t r = 0; r < shape.rows; ++r) {
    buffer[(r + 1) * stride - 1] = 0;
    std::memcpy(buffer + r * stride, source.address(row + r, col), shape.cols * sizeof(uint16_t));
  }
  return {buffer, stride};
}

Block OperandForm::read_down(Worker& worker, const Tensor& source, int64_t row, int64_t col,
                             Shape shape, float* buffer) const {
  if (!paired_) return worker.read(source, row, col, shape, buffer);
  worker.kernels.convert.pair_rows(source.address(row, col), source.row_stride(), shape,
                                   {buffer, shape.cols});
  return {buffer, shape.cols};
}

PanelBuffer::PanelBuffer(Worker& worker, Shape capacity, OperandForm form)
    : worker_(worker),
      form_(form),
      width_(worker.kernels.product.panel_width),
      panels_(worker.scratch(form.words(capacity.rows) * round_up(capacity.cols, width_))),
      widened_(worker.scratch(kWidenedRows * capacity.rows)) {}

Panels PanelBuffer::pack(const Tensor& source, int64_t row, int64_t col, Shape shape) {
  const Panels panels{panels_, form_.words(shape.rows) * width_};
  worker_.kernels.product.pack(source.dtype(), form_.paired(), source.address(row, col),
                               source.row_stride(), shape, panels_, panels.panel_stride);
  return panels;
}

Panels PanelBuffer::pack_transposed(const Tensor& source, int64_t row, int64_t col, Shape shape) {
  const Panels panels{panels_, form_.words(shape.cols) * width_};
  const int64_t step = std::min(kWidenedRows, width_);
  for (int64_t j = 0; j < shape.rows; j += step) {
    const Shape part{std::min(step, shape.rows - j), shape.cols};
    worker_.kernels.product.pack_transposed(
        form_.read_along(worker_, source, row + j, col, part, widened_), part.rows,
        form_.words(part.cols), panels_ + j / width_ * panels.panel_stride + j % width_);
  }
  return panels;
}

}  // namespace bevatron::cpu
