#include <cmath>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {

void CpuBackend::compute(const Quantize& op) {
  const float factor = *op.scale.data<float>();
  const Tensor row_maxima = empty(DType::f32, {op.x.rows()});
  const auto maxima = row_maxima.values<float>();
  team_.for_rows(op.x.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    float* buffer = worker.scratch_for(op.x, op.x.cols());
    for (int64_t row = first; row < end; ++row) {
      maxima[row] =
          worker.kernels.convert.quantize(worker.read_row(op.x, row, buffer), factor,
                                          op.out.dtype(), op.out.address(row), op.x.cols());
    }
  });
  if (!op.amax) return;
  float& largest = *op.amax.data<float>();
  for (const float value : maxima) largest = std::max(largest, value);
}

void CpuBackend::compute(const ScaleUpdate& op) {
  const int64_t length = op.history.cols();
  for (int64_t cast = 0; cast < op.history.rows(); ++cast) {
    const float newest = *op.amax.data<float>(cast);
    if (newest < 0) continue;
    auto* history = op.history.data<float>(cast);
    std::shift_right(history, history + length, 1);
    history[0] = newest;
    const float amax = op.use_largest ? *std::max_element(history, history + length) : newest;
    const float scale = op.limit / amax;
    if (scale > 0 && std::isfinite(scale)) *op.scales.data<float>(cast) = scale;
  }
}

}  // namespace bevatron::cpu
