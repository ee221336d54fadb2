// Factors per channel, and the pieces of an RMS norm whose channels lie on several ranks.

#include <cmath>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {
namespace {

float factor_of(const RowNorm& norm, int64_t row) {
  if (!norm.squares) return 1;
  const float mean_square = *norm.squares.data<float>(row) / static_cast<float>(norm.width);
  return 1 / std::sqrt(mean_square + static_cast<float>(norm.epsilon));
}

}  // namespace

void CpuBackend::compute(const DotRows& op) {
  team_.for_rows(op.a.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    const float* gains = worker.read_vector(op.gain);
    float* left = worker.scratch_for(op.a, op.a.cols());
    float* right = worker.scratch_for(op.b, op.a.cols());
    for (int64_t row = first; row < end; ++row) {
      *op.out.data<float>(row) = worker.kernels.row.dot(
          worker.read_row(op.a, row, left), worker.read_row(op.b, row, right), gains, op.a.cols());
    }
  });
}

void CpuBackend::compute(const ChannelScale& op) {
  const int64_t width = op.x.cols();
  team_.for_rows(op.x.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    const float* gain = worker.read_vector(op.gain);
    float* x = worker.scratch_for(op.x, width);
    float* addend = worker.scratch_for(op.addend, width);
    float* buffer = worker.scratch_for(op.out, width);
    for (int64_t row = first; row < end; ++row) {
      float* out = Worker::output(op.out, row, buffer);
      worker.kernels.row.scale(worker.read_row(op.x, row, x), factor_of(op.norm, row), gain,
                               worker.read_row(op.addend, row, addend), out, width);
      worker.write_row(out, op.out, row);
    }
  });
}

void CpuBackend::compute(const ChannelScaleBackward& op) {
  const int64_t width = op.x.cols();
  const int64_t step = rows_per_partial(op.x.shape());
  const Tensor partials = empty(DType::f32, {ceil_div(op.x.rows(), step), width});
  team_.for_ranges(op.x.rows(), step, [&](Worker& worker, int64_t first, int64_t end) {
    const float* gain = worker.read_vector(op.gain);
    float* x = worker.scratch_for(op.x, width);
    float* out_grad = worker.scratch_for(op.out_grad, width);
    float* buffer = worker.scratch_for(op.x_grad, width);
    auto* sums = partials.data<float>(first / step);
    std::fill_n(sums, width, 0.0F);
    for (int64_t row = first; row < end; ++row) {
      const float factor = factor_of(op.norm, row);
      const float aligned =
          op.dots ? *op.dots.data<float>(row) * factor / static_cast<float>(op.norm.width) : 0;
      float* x_grad = Worker::output(op.x_grad, row, buffer);
      worker.kernels.row.scale_backward({.x = worker.read_row(op.x, row, x),
                                         .gain = gain,
                                         .out_grad = worker.read_row(op.out_grad, row, out_grad),
                                         .x_grad = x_grad,
                                         .gain_grad = sums},
                                        factor, aligned, width);
      worker.write_row(x_grad, op.x_grad, row);
    }
  });
  sum_partials(partials, op.gain_grad);
}

}  // namespace bevatron::cpu
