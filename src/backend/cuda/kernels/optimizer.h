#pragma once

#include "backend/cuda/kernels/access.h"
#include "backend/cuda/kernels/team.h"
#include "ops/step_guard.h"

namespace bevatron::cuda::kernels {

/// For each span of one long row, the sum of the squares or the number of zeros.
struct MeasureSpans {
  static constexpr int64_t kSpan = 8192;

  View x;
  bool count_zeros;
  double* sums;

  Extent extent() const { return {(x.cols + kSpan - 1) / kSpan, kSpan / kChunk}; }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t span) const {
    const int64_t first = span * kSpan;
    const double sum = team_sum(team, chunks_in(smaller(x.cols - first, kSpan)), [&](int64_t i) {
      const int64_t col = first + i * kChunk;
      const Chunk values = Floats::load(x, 0, col);
      if (count_zeros) {
        const Chunk zeros = chunk_of([&](int j) { return values[j] == 0 ? 1.0F : 0.0F; });
        return double{sum_of(first_of(zeros, x.cols - col, 0))};
      }
      double squares = 0;  // In fp32, those of a scaled gradient could overflow.
      BEVATRON_UNROLL
      for (const double value : values.values) squares += value * value;
      return squares;
    });
    team.once([&] { sums[span] = sum; });
  }
};

struct AddToTotal {
  const double* terms;
  int64_t count;
  double* total;

  Extent extent() const { return {1, count}; }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t /*row*/) const {
    const double sum = team_sum(team, count, [&](int64_t i) { return terms[i]; });
    team.once([&] { *total += sum; });
  }
};

struct Guard {
  explicit Guard(const StepGuard& guard)
      : sums(array_of<double>(guard.sums)),
        grad_scale(guard.grad_scale),
        clip_norm(guard.clip_norm) {}

  BEVATRON_ANYWHERE double scale() const {
    return sums != nullptr ? guarded_grad_scale(sums, grad_scale, clip_norm) : grad_scale;
  }

  const double* sums;
  double grad_scale;
  double clip_norm;
};

struct LinearUpdate {
  View target;
  View grad;
  View other;
  View narrow;
  Guard guard;
  float keep;
  float other_factor;
  double grad_factor;
  bool sign_of_other;

  Extent extent() const { return target.extent(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const Chunk raw = load_or_zeros<Floats>(other, row, col);
    const Chunk term = chunk_of(
        [&](int i) { return sign_of_other && raw[i] != 0 ? copysignf(1, raw[i]) : raw[i]; });
    Chunk sum = Floats::load(target, row, col) * keep + term * other_factor;
    const double scale = guard.scale();
    if (std::isnan(scale)) return;
    if (grad) sum = sum + Floats::load(grad, row, col) * static_cast<float>(grad_factor * scale);
    Floats::store(target, row, col, sum);
    if (narrow) Access::store(narrow, row, col, sum);
  }
};

struct AdamW {
  View master;
  View grad;
  View mean;
  View variance;
  View narrow;
  Guard guard;
  float mean_keep, mean_gain;  ///< beta1 and 1 - beta1, each rounded from fp64.
  float variance_keep, variance_gain;
  float step_size;            ///< lr / (1 - beta1^step)
  float variance_correction;  ///< 1 / (1 - beta2^step)
  float epsilon;
  float decay;  ///< lr * weight_decay
  std::array<ElementRuns::Run, ElementRuns::kMost> undecayed;

  Extent extent() const { return master.extent(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    const Chunk raw = Floats::load(grad, row, col);
    Chunk m = Floats::load(mean, row, col);
    Chunk v = Floats::load(variance, row, col);
    Chunk weight = Floats::load(master, row, col);
    const double scale = guard.scale();
    if (std::isnan(scale)) return;

    const Chunk g = raw * static_cast<float>(scale);
    m = m * mean_keep + g * mean_gain;
    v = v * variance_keep + g * g * variance_gain;
    const Chunk step =
        chunk_of([&](int i) { return m[i] / (sqrtf(v[i] * variance_correction) + epsilon); });
    float own_decay = decay;
    BEVATRON_UNROLL
    for (const ElementRuns::Run& run : undecayed) {
      if (run.first <= col && col < run.end) own_decay = 0;
    }
    weight = weight - (step * step_size + weight * own_decay);
    Floats::store(mean, row, col, m);
    Floats::store(variance, row, col, v);
    Floats::store(master, row, col, weight);
    if (narrow) Access::store(narrow, row, col, weight);
  }
};

}  // namespace bevatron::cuda::kernels
