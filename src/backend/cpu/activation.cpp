#include <cmath>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {
namespace {

/// One row at a time of an activation's input and its factor, as floats within their limits.
class GateRows {
 public:
  GateRows(Worker& worker, const Tensor& x, const Tensor& factor, const GateLimits& limits)
      : worker_(worker),
        x_(x),
        factor_(factor),
        width_(x.cols()),
        bound_(limits.clamp > 0 ? static_cast<float>(limits.clamp) : INFINITY),
        offset_(static_cast<float>(limits.offset)),
        widened_x_(worker.scratch_for(x, width_)),
        widened_factor_(worker.scratch_for(factor, width_)),
        limited_(limits ? worker.scratch(2 * width_) : nullptr) {}

  void read(int64_t row) {
    given_x_ = worker_.read_row(x_, row, widened_x_);
    given_factor_ = worker_.read_row(factor_, row, widened_factor_);
    if (limited_ == nullptr) return;
#pragma omp simd
    for (int64_t c = 0; c < width_; ++c) {
      limited_[c] = std::min(given_x_[c], bound_);
      limited_[width_ + c] = std::min(std::max(given_factor_[c], -bound_), bound_) + offset_;
    }
  }

  const float* x() const { return limited_ != nullptr ? limited_ : given_x_; }
  const float* factor() const { return limited_ != nullptr ? limited_ + width_ : given_factor_; }

  void stop_gradients_beyond_limits(float* x_grad, float* factor_grad) const {
    if (limited_ == nullptr) return;
#pragma omp simd
    for (int64_t c = 0; c < width_; ++c) {
      x_grad[c] = given_x_[c] > bound_ ? 0 : x_grad[c];
      factor_grad[c] = std::abs(given_factor_[c]) > bound_ ? 0 : factor_grad[c];
    }
  }

 private:
  Worker& worker_;
  const Tensor& x_;
  const Tensor& factor_;
  int64_t width_;
  float bound_;
  float offset_;
  float* widened_x_;
  float* widened_factor_;
  float* limited_;  ///< Null without limits.
  const float* given_x_ = nullptr;
  const float* given_factor_ = nullptr;
};

}  // namespace

void CpuBackend::compute(const Activate& op) {
  if (is_gated(op.kind)) return compute(op.without_gated_kind());
  const int64_t width = op.x.cols();
  team_.for_rows(op.x.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    GateRows in(worker, op.x, op.factor, op.limits);
    float* buffer = worker.scratch_for(op.out, width);
    for (int64_t row = first; row < end; ++row) {
      in.read(row);
      float* values = Worker::output(op.out, row, buffer);
      worker.kernels.row.activation(op.kind, in.x(), in.factor(), values, width);
      if (op.row_scales)
        worker.scale(values, *op.row_scales.data<float>(row), nullptr, values, width);
      worker.write_row(values, op.out, row);
    }
  });
}

void CpuBackend::compute(const ActivateBackward& op) {
  if (is_gated(op.kind)) return compute(op.without_gated_kind());
  const int64_t width = op.x.cols();
  team_.for_rows(op.x.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    const RowKernels& kernels = worker.kernels.row;
    GateRows in(worker, op.x, op.factor, op.limits);
    float* out_grad = worker.scratch_for(op.out_grad, width);
    float* x_grad = worker.scratch_for(op.x_grad, width);
    float* factor_grad = worker.scratch_for(op.factor_grad, width);
    float* spare = op.row_scales ? worker.scratch(width) : nullptr;
    for (int64_t row = first; row < end; ++row) {
      in.read(row);
      ActivationRowBackward values{
          .x = in.x(),
          .factor = in.factor(),
          .out_grad = worker.read_row(op.out_grad, row, out_grad),
          .x_grad = Worker::output(op.x_grad, row, x_grad),
          .factor_grad = op.factor ? Worker::output(op.factor_grad, row, factor_grad) : nullptr};
      if (op.row_scales) {
        kernels.activation(op.kind, values.x, values.factor, spare, width);
        *op.row_scales_grad.data<float>(row) = kernels.dot(spare, values.out_grad, nullptr, width);
        worker.scale(values.out_grad, *op.row_scales.data<float>(row), nullptr, spare, width);
        values.out_grad = spare;
      }
      kernels.activation_backward(op.kind, values, width);
      in.stop_gradients_beyond_limits(values.x_grad, values.factor_grad);
      worker.write_row(values.x_grad, op.x_grad, row);
      if (op.factor) worker.write_row(values.factor_grad, op.factor_grad, row);
    }
  });
}

}  // namespace bevatron::cpu
