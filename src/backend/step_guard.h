#pragma once

#include <cmath>

#include "backend/ops.h"

#ifdef __CUDACC__
#define BEVATRON_GUARD_FUNCTION __host__ __device__ inline
#else
#define BEVATRON_GUARD_FUNCTION inline
#endif

namespace bevatron {

/// What a guarded AdamStep multiplies its gradient by, given the values of its `guard`. NaN means
/// that the step is skipped. The host and every backend decide by this one function.
BEVATRON_GUARD_FUNCTION double guarded_grad_scale(const double* guard, double grad_scale,
                                                  double clip_norm) {
  const double norm = std::sqrt(guard[guard_squares]) * grad_scale;
  if (!std::isfinite(norm) || !std::isfinite(guard[guard_loss])) return NAN;
  const double shrink = clip_norm / (norm + 1e-6);
  return clip_norm > 0 && shrink < 1 ? grad_scale * shrink : grad_scale;
}

/// For a backend whose tensors are in host memory.
inline double guarded_grad_scale(const AdamStep& op) {
  return op.guard ? guarded_grad_scale(op.guard.data<double>(), op.grad_scale, op.clip_norm)
                  : op.grad_scale;
}

}  // namespace bevatron
