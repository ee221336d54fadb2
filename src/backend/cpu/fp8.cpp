#include <atomic>
#include <cmath>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {
namespace {

/// From any number of threads at once.
void raise_shared_maximum(float& largest, float magnitude) {
  const std::atomic_ref<float> shared(largest);
  float seen = shared.load(std::memory_order_relaxed);
  while (seen < magnitude &&
         !shared.compare_exchange_weak(seen, magnitude, std::memory_order_relaxed)) {
  }
}

/// Raises the blocks' `largest` to the finite magnitudes of one strip. Both buffers hold a row.
void measure_fp8_strip(const Worker& worker, const RoundToFp8& op, int64_t strip,
                       const Tensor& largest, float* buffer, float* by_column) {
  const int64_t cols = op.x.cols();
  const int64_t band = strip / op.strips_per_block();
  const int64_t first =
      band * op.block.rows + strip % op.strips_per_block() * RoundToFp8::kStripRows;
  const int64_t end =
      std::min({first + RoundToFp8::kStripRows, (band + 1) * op.block.rows, op.x.rows()});
  std::fill_n(by_column, cols, 0.0F);
  for (int64_t row = first; row < end; ++row) {
    const float* values = worker.read_row(op.x, row, buffer);
#pragma omp simd
    for (int64_t c = 0; c < cols; ++c) {
      const float magnitude = std::abs(values[c]) < INFINITY ? std::abs(values[c]) : 0;
      by_column[c] = magnitude > by_column[c] ? magnitude : by_column[c];
    }
  }
  for (int64_t block = 0; block < largest.cols(); ++block) {
    const float* own = by_column + block * op.block.cols;
    const int64_t count = std::min(op.block.cols, cols - block * op.block.cols);
    raise_shared_maximum(largest.data<float>(band)[block], *std::max_element(own, own + count));
  }
}

void round_fp8_rows(Worker& worker, const RoundToFp8& op, const Tensor& largest, int64_t first,
                    int64_t end) {
  const int64_t cols = op.x.cols();
  float* buffer = worker.scratch_for(op.x, cols);
  float* scales = worker.scratch(cols);
  float* rounded = worker.scratch(cols);
  void* codes = worker.scratch(cols);
  for (int64_t row = first; row < end; ++row) {
    const bool new_band = row == first || row % op.block.rows == 0;
    for (int64_t block = 0; new_band && block < largest.cols(); ++block) {
      std::fill_n(
          scales + block * op.block.cols, std::min(op.block.cols, cols - block * op.block.cols),
          RoundToFp8::scale_for(largest.data<float>(row / op.block.rows)[block], op.format));
    }
    const float* values = worker.read_row(op.x, row, buffer);
#pragma omp simd
    for (int64_t c = 0; c < cols; ++c) rounded[c] = values[c] * scales[c];
    worker.kernels.convert.narrow({rounded, cols}, {1, cols}, op.format, codes, cols);
    worker.kernels.convert.widen(op.format, codes, cols, {1, cols}, {rounded, cols});
#pragma omp simd
    for (int64_t c = 0; c < cols; ++c) {
      const float restored = rounded[c] / scales[c];
      rounded[c] = std::abs(values[c]) < INFINITY ? restored : values[c];
    }
    worker.write_row(rounded, op.out, row);
  }
}

}  // namespace

void CpuBackend::compute(const RoundToFp8& op) {
  const int64_t cols = op.x.cols();
  const Tensor largest = zeros(DType::f32, op.blocks());
  const Shape strips{largest.rows() * op.strips_per_block(),
                     cols * std::min(op.block.rows, RoundToFp8::kStripRows)};
  team_.for_rows(strips, [&](Worker& worker, int64_t first, int64_t end) {
    float* buffer = worker.scratch_for(op.x, cols);
    float* by_column = worker.scratch(cols);
    for (int64_t strip = first; strip < end; ++strip)
      measure_fp8_strip(worker, op, strip, largest, buffer, by_column);
  });
  team_.for_rows(op.x.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    round_fp8_rows(worker, op, largest, first, end);
  });
}

void CpuBackend::compute(const Quantize& op) {
  constexpr int64_t kTurnedRows = 32;
  const float factor = op.scale ? *op.scale.data<float>() : 1;
  const Tensor& result = op.out ? op.out : op.transposed;
  const int64_t cols = op.x.cols();
  const Tensor row_maxima = empty(DType::f32, {op.x.rows()});
  const auto maxima = row_maxima.values<float>();
  const int64_t step = op.transposed ? kTurnedRows : rows_per_task(op.x.shape());
  team_.for_ranges(op.x.rows(), step, [&](Worker& worker, int64_t first, int64_t end) {
    float* buffer = worker.scratch_for(op.x, cols);
    const TypedRows codes =
        op.out ? TypedRows{op.out.address(first), op.out.row_stride() * size_of(op.out.dtype())}
               : TypedRows{reinterpret_cast<std::byte*>(
                               worker.scratch(op.transposed ? kTurnedRows * cols : cols)),
                           op.transposed ? cols : 0};
    for (int64_t row = first; row < end; ++row) {
      maxima[row] = worker.kernels.convert.quantize(worker.read_row(op.x, row, buffer), factor,
                                                    result ? result.dtype() : DType::f32,
                                                    codes.row<void>(row - first), cols);
    }
    for (int64_t c = 0; op.transposed && c < cols; ++c) {
      std::byte* column = op.transposed.address(c, first);
      for (int64_t r = 0; r < end - first; ++r) column[r] = codes.row<std::byte>(r)[c];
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
