// The convolution along tokens. A task takes a block of rows and columns, a window at a time.

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {
namespace {

constexpr int64_t kWindowRows = 64;
constexpr int64_t kWindowCols = 512;

/// Rows of one segment, and how many more of it lie on either side within the taps' reach.
struct ConvWindow {
  int64_t first, rows, earlier, later;
};

class ConvBlock {
 public:
  ConvBlock(Worker& worker, const Tensor& x, const Tensor& weight, int64_t block)
      : col(block * kWindowCols),
        cols(std::min(kWindowCols, x.cols() - col)),
        width(weight.cols()),
        worker_(worker),
        x_(x),
        taps_(tile(width)),
        inputs_(tile(kWindowRows + 2 * width)) {
    const float* by_channel = worker.read_vector(weight.slice_rows(col, cols));
    for (int64_t w = 0; w < width; ++w) {
      for (int64_t c = 0; c < cols; ++c) taps_.row(w)[c] = by_channel[c * width + w];
    }
  }

  Tile tile(int64_t rows) const { return {worker_.scratch(rows * cols), cols}; }
  Block taps() const { return taps_; }

  template <class Visit>
  void for_windows(const Tensor& offsets, int64_t first, int64_t end, const Visit& visit) const {
    const auto bounds = offsets.values<int32_t>();
    for (int64_t row = first; row < end;) {
      const auto next = std::ranges::upper_bound(bounds, row);
      const int64_t stop = std::min({row + kWindowRows, end, int64_t{*next}});
      visit(ConvWindow{row, stop - row, std::min(width - 1, row - next[-1]),
                       std::min(width - 1, *next - stop)});
      row = stop;
    }
  }

  void widen(const Tensor& from, int64_t row, int64_t rows, float* to) const {
    worker_.kernels.convert.widen(from.dtype(), from.address(row, col), from.row_stride(),
                                  {rows, cols}, {to, cols});
  }

  /// x from width - 1 rows before the window on, with zeros in place of an earlier segment.
  Block inputs(const ConvWindow& window, int64_t rows) const {
    const int64_t missing = width - 1 - window.earlier;
    std::fill_n(inputs_.data, missing * cols, 0.0F);
    widen(x_, window.first - window.earlier, window.earlier + rows, inputs_.row(missing));
    return inputs_;
  }

  const int64_t col, cols, width;

 private:
  Worker& worker_;
  const Tensor& x_;
  Tile taps_;
  Tile inputs_;
};

/// Enough that laying out the taps costs little, and that their partial sums stay few.
int64_t conv_task_rows(const Tensor& x) {
  return round_up(std::max(2 * kWindowRows, ceil_div(x.rows(), 64)), kWindowRows);
}

}  // namespace

void CpuBackend::compute(const CausalConv& op) {
  const int64_t step = conv_task_rows(op.x);
  const int64_t blocks = ceil_div(op.x.cols(), kWindowCols);
  team_.for_tasks(ceil_div(op.x.rows(), step) * blocks, [&](Worker& worker, int64_t task) {
    const ConvBlock block(worker, op.x, op.weight, task % blocks);
    const Tile out = block.tile(kWindowRows);
    const int64_t first = task / blocks * step;
    block.for_windows(op.offsets, first, std::min(first + step, op.x.rows()),
                      [&](ConvWindow window) {
                        const Shape shape{window.rows, block.cols};
                        worker.kernels.delta.convolve(block.inputs(window, window.rows),
                                                      block.taps(), block.width, shape, out);
                        worker.write(out.data, op.out, window.first, block.col, shape);
                      });
  });
}

void CpuBackend::compute(const CausalConvBackward& op) {
  const int64_t step = conv_task_rows(op.x);
  const int64_t blocks = ceil_div(op.x.cols(), kWindowCols);
  const Tensor partials = empty(DType::f32, {ceil_div(op.x.rows(), step), op.weight.count()});
  team_.for_tasks(partials.rows() * blocks, [&](Worker& worker, int64_t task) {
    const ConvBlock block(worker, op.x, op.weight, task % blocks);
    const Tile grads = block.tile(kWindowRows + block.width);
    const Tile x_grad = block.tile(kWindowRows);
    const Tile tap_grads = block.tile(block.width);
    std::fill_n(tap_grads.data, block.width * block.cols, 0.0F);
    const int64_t first = task / blocks * step;
    block.for_windows(
        op.offsets, first, std::min(first + step, op.x.rows()), [&](ConvWindow window) {
          const Shape shape{window.rows, block.cols};
          const int64_t reached = window.rows + window.later;
          block.widen(op.out_grad, window.first, reached, grads.data);
          worker.kernels.delta.convolve_backward(block.inputs(window, reached), block.taps(),
                                                 block.width, shape, window.later, grads, x_grad,
                                                 tap_grads);
          worker.write(x_grad.data, op.x_grad, window.first, block.col, shape);
        });
    float* by_channel = partials.data<float>(task / blocks) + block.col * block.width;
    for (int64_t w = 0; w < block.width; ++w) {
      for (int64_t c = 0; c < block.cols; ++c)
        by_channel[c * block.width + w] = tap_grads.row(w)[c];
    }
  });
  sum_partials(partials, op.weight_grad);
}

}  // namespace bevatron::cpu
