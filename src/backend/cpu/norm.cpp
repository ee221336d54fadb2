// Norms, and the sums over rows that their gradients and those of biases need.

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {

int64_t CpuBackend::rows_per_partial(Shape shape) {
  constexpr int64_t kMaxPartials = 128;
  return std::max({int64_t{32}, ceil_div(Team::kTaskElements, std::max<int64_t>(shape.cols, 1)),
                   ceil_div(shape.rows, kMaxPartials)});
}

void CpuBackend::sum_partials(const Tensor& partials, const GradientSink& out) {
  if (!out.sum) return;
  const int64_t step = round_up(ceil_div(4 * Team::kTaskElements, partials.rows() + 1), 16);
  team_.for_ranges(partials.cols(), step, [&](Worker& worker, int64_t first, int64_t end) {
    float* sum = out.sum.data<float>() + first;
    if (!out.accumulate) std::fill_n(sum, end - first, 0.0F);
    for (int64_t row = 0; row < partials.rows(); ++row) {
      worker.add(partials.data<float>(row) + first, sum, end - first);
    }
  });
}

void CpuBackend::compute(const SumRows& op) {
  const int64_t step = rows_per_partial(op.x.shape());
  const Tensor partials = empty(DType::f32, {ceil_div(op.x.rows(), step), op.x.cols()});
  team_.for_ranges(op.x.rows(), step, [&](Worker& worker, int64_t first, int64_t end) {
    float* buffer = worker.scratch_for(op.x, op.x.cols());
    auto* sum = partials.data<float>(first / step);
    std::fill_n(sum, op.x.cols(), 0.0F);
    for (int64_t row = first; row < end; ++row) {
      worker.add(worker.read_row(op.x, row, buffer), sum, op.x.cols());
    }
  });
  sum_partials(partials, op.out);
}

void CpuBackend::compute(const Normalize& op) {
  const int64_t run = op.gain.count();
  team_.for_rows(op.x.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    const float* gains = worker.read_vector(op.gain);
    const float* biases = worker.read_vector(op.bias);
    float* input = worker.scratch_for(op.x, op.x.cols());
    float* buffer = worker.scratch_for(op.out, op.x.cols());
    for (int64_t row = first; row < end; ++row) {
      float* values = Worker::output(op.out, row, buffer);
      const float* x = worker.read_row(op.x, row, input);
      for (int64_t at = 0; at < op.x.cols(); at += run) {
        worker.kernels.row.norm(op.options, x + at, gains, biases, values + at, run);
      }
      worker.write_row(values, op.out, row);
    }
  });
}

void CpuBackend::compute(const NormBackward& op) {
  const int64_t width = op.x.cols();
  const int64_t run = op.gain.count();
  const int64_t step = rows_per_partial(op.x.shape());
  const Tensor partials = empty(DType::f32, {ceil_div(op.x.rows(), step), 2 * run});
  team_.for_ranges(op.x.rows(), step, [&](Worker& worker, int64_t first, int64_t end) {
    const float* gain = worker.read_vector(op.gain);
    float* x = worker.scratch_for(op.x, width);
    float* out_grad = worker.scratch_for(op.out_grad, width);
    float* addend = worker.scratch_for(op.addend, width);
    float* buffer = worker.scratch_for(op.x_grad, width);
    auto* sums = partials.data<float>(first / step);
    std::fill_n(sums, 2 * run, 0.0F);
    for (int64_t row = first; row < end; ++row) {
      float* x_grad = Worker::output(op.x_grad, row, buffer);
      const float* x_row = worker.read_row(op.x, row, x);
      const float* out_grad_row = worker.read_row(op.out_grad, row, out_grad);
      const float* addend_row = worker.read_row(op.addend, row, addend);
      for (int64_t at = 0; at < width; at += run) {
        worker.kernels.row.norm_backward(op.options,
                                         {.x = x_row + at,
                                          .gain = gain,
                                          .out_grad = out_grad_row + at,
                                          .addend = op.addend ? addend_row + at : nullptr,
                                          .x_grad = x_grad + at,
                                          .gain_grad = sums,
                                          .bias_grad = sums + run},
                                         run);
      }
      worker.write_row(x_grad, op.x_grad, row);
    }
  });
  sum_partials(partials.slice_cols(0, run), op.gain_grad);
  sum_partials(partials.slice_cols(run, run), op.bias_grad);
}

}  // namespace bevatron::cpu
