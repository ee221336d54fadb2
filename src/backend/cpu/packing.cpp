#include "backend/cpu/packing.h"

namespace bevatron::cpu {

PanelBuffer::PanelBuffer(Worker& worker, Shape capacity)
    : worker_(worker),
      width_(worker.kernels.product.panel_width),
      panels_(worker.scratch(capacity.rows * round_up(capacity.cols, width_))),
      widened_(worker.scratch(kWidenedRows * std::max(capacity.rows, capacity.cols))) {}

Panels PanelBuffer::pack(const Tensor& source, int64_t row, int64_t col, Shape shape) {
  const Panels panels{panels_, shape.rows * width_};
  for (int64_t k = 0; k < shape.rows; k += kWidenedRows) {
    const Shape part{std::min(kWidenedRows, shape.rows - k), shape.cols};
    worker_.kernels.product.pack(worker_.read(source, row + k, col, part, widened_), part.rows,
                                 part.cols, panels, k);
  }
  return panels;
}

Panels PanelBuffer::pack_transposed(const Tensor& source, int64_t row, int64_t col, Shape shape) {
  const Panels panels{panels_, shape.cols * width_};
  const int64_t step = std::min(kWidenedRows, width_);
  for (int64_t j = 0; j < shape.rows; j += step) {
    const Shape part{std::min(step, shape.rows - j), shape.cols};
    worker_.kernels.product.pack_transposed(
        worker_.read(source, row + j, col, part, widened_), part.rows, part.cols,
        panels_ + j / width_ * panels.panel_stride + j % width_);
  }
  return panels;
}

}  // namespace bevatron::cpu
