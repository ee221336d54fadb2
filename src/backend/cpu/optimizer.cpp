#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "ops/step_guard.h"

namespace bevatron::cpu {

void CpuBackend::compute(const SumSquares& op) {
  const float* values = op.x.values<float>().data();
  sum_ranges(op.x.count(), Team::kTaskElements, op.total,
             [&](Worker& worker, int64_t first, int64_t end) {
               return worker.kernels.row.sum_squares(values + first, end - first);
             });
}

void CpuBackend::compute(const CountZeros& op) {
  const float* values = op.x.values<float>().data();
  sum_ranges(op.x.count(), Team::kTaskElements, op.total, [&](Worker&, int64_t first, int64_t end) {
    return static_cast<double>(std::count(values + first, values + end, 0.0F));
  });
}

void CpuBackend::compute(const AdamStep& op) {
  const double grad_scale = op.guard.scale_on_host();
  if (std::isnan(grad_scale)) return;
  const auto step = static_cast<double>(op.step);
  const AdamRow whole{
      .master = op.master.values<float>().data(),
      .grad = op.grad.values<float>().data(),
      .mean = op.mean.values<float>().data(),
      .variance = op.variance.values<float>().data(),
      .grad_scale = static_cast<float>(grad_scale),
      .decay_factor = static_cast<float>(1 - op.lr * op.weight_decay),
      .step_size = static_cast<float>(op.lr / (1 - std::pow(op.beta1, step))),
      .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(op.beta2, step))),
      .mean_rate = static_cast<float>(1 - op.beta1),
      .variance_rate = static_cast<float>(1 - op.beta2),
      .epsilon = static_cast<float>(op.epsilon)};
  const auto update = [&](Worker& worker, int64_t first, int64_t end, bool decays) {
    if (first >= end) return;
    AdamRow row = whole;
    row.master += first;
    row.grad += first;
    row.mean += first;
    row.variance += first;
    if (!decays) row.decay_factor = 1;
    worker.kernels.row.adamw(row, end - first);
    if (op.narrow) worker.write(row.master, op.narrow, 0, first, end - first);
  };
  team_.for_ranges(op.master.count(), Team::kTaskElements,
                   [&](Worker& worker, int64_t first, int64_t end) {
                     for (const ElementRuns::Run& run : op.undecayed.runs) {
                       if (run.end <= first || run.first >= end) continue;
                       update(worker, first, run.first, true);
                       update(worker, std::max(first, run.first), std::min(run.end, end), false);
                       first = run.end;
                     }
                     update(worker, first, end, true);
                   });
}

void CpuBackend::compute(const LinearUpdate& op) {
  const double scale = op.guard.scale_on_host();
  if (std::isnan(scale)) return;
  float* target = op.target.values<float>().data();
  // An absent term reads the target, with a factor of 0.
  const float* other = op.other ? op.other.values<float>().data() : target;
  const float* grad = op.grad ? op.grad.values<float>().data() : target;
  const auto keep = static_cast<float>(op.keep);
  const auto other_factor = static_cast<float>(op.other ? op.other_factor : 0);
  const auto grad_factor = static_cast<float>(op.grad ? op.grad_factor * scale : 0);
  const auto update = [&](int64_t first, int64_t end, const auto& term) {
#pragma omp simd
    for (int64_t i = first; i < end; ++i)
      target[i] = keep * target[i] + other_factor * term(other[i]) + grad_factor * grad[i];
  };
  team_.for_ranges(
      op.target.count(), Team::kTaskElements, [&](Worker& worker, int64_t first, int64_t end) {
        if (op.sign_of_other) {
          update(first, end, [](float x) { return x == 0 ? 0 : std::copysign(1.0F, x); });
        } else {
          update(first, end, std::identity());
        }
        if (op.narrow) worker.write(target + first, op.narrow, 0, first, end - first);
      });
}

}  // namespace bevatron::cpu
