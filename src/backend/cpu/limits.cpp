#include "backend/cpu/cpu_backend.h"
#include "base/stopwatch.h"

namespace bevatron::cpu {
namespace {

/// The best of several tries, since anything else on the machine can only slow one down.
template <class Work>
double best_rate(int tries, const Work& work) {
  double best = 0;
  for (int attempt = 0; attempt < tries; ++attempt) {
    const Stopwatch stopwatch;
    const double amount = work();
    best = std::max(best, amount / stopwatch.seconds());
  }
  return best;
}

}  // namespace

DeviceLimits CpuBackend::measure_limits(DType factors) {
  const bool paired = factors == DType::bf16 && team_.kernels().product.takes_pairs;
  const double own_flops = best_rate(20, [&] {
    const Tensor total = zeros(DType::f64, {1});
    sum_ranges(8 * team_.size(), 1, total, [paired](Worker& worker, int64_t, int64_t) {
      return worker.kernels.product.multiply_in_registers(paired, 200'000);
    });
    return *total.data<double>();
  });
  double flops = own_flops;
  if (factors == DType::bf16 && bf16_units_) {
    // Only oneDNN drives these units, so their limit is its best product.
    const Tensor rows = zeros(factors, {int64_t{1024} * team_.size(), 1024});
    const Matmul product{rows, zeros(factors, {1024, 1024}), empty_like(rows)};
    flops = best_rate(10, [&] {
      run(product);
      return product.cost().flops;
    });
  }

  if (!bytes_per_second_) {
    // An update in place, as most passes over memory are, of more than the caches hold.
    const Shape shape{int64_t{1} << 13, int64_t{1} << 12};
    const Tensor x = zeros(DType::f32, shape);
    const Tensor y = zeros(DType::f32, shape);
    bytes_per_second_ = best_rate(5, [&] {
      run(DropoutAdd{.x = x, .residual = y, .out = y});
      return 3 * static_cast<double>(x.byte_count());
    });
  }
  return {flops, *bytes_per_second_, own_flops};
}

}  // namespace bevatron::cpu
