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

DeviceLimits CpuBackend::measure_limits() {
  const double flops = best_rate(20, [&] {
    const Tensor total = zeros(DType::f64, {1});
    sum_ranges(8 * team_.size(), 1, total, [](Worker& worker, int64_t, int64_t) {
      return worker.kernels.product.multiply_in_registers(200'000);
    });
    return *total.data<double>();
  });

  // An update in place, as most passes over memory are, of more than the caches hold.
  const Shape shape{int64_t{1} << 13, int64_t{1} << 12};
  const Tensor x = zeros(DType::f32, shape);
  const Tensor y = zeros(DType::f32, shape);
  const double bytes = best_rate(5, [&] {
    run(DropoutAdd{.x = x, .residual = y, .out = y});
    return 3 * static_cast<double>(x.byte_count());
  });
  return {flops, bytes};
}

}  // namespace bevatron::cpu
