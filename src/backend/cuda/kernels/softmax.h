#pragma once

#include <cfloat>

#include "backend/cuda/kernels/access.h"
#include "backend/cuda/kernels/team.h"

// The softmax of the loss, with the parts that attention shares.

namespace bevatron::cuda::kernels {

/// The largest of some values, and the sum of exp(value - max). Infinity or NaN makes the sum NaN.
struct ExpSum {
  float max = -INFINITY;
  float sum = 0;

  static BEVATRON_ANYWHERE ExpSum of(const Chunk& values) {
    const float max = fmaxf(max_of(values), -FLT_MAX);
    return {max, sum_of(chunk_of([&](int i) { return quick_exp(values[i] - max); }))};
  }

  BEVATRON_ANYWHERE ExpSum operator+(const ExpSum& other) const {
    const float shrink = max == other.max ? 1 : quick_exp(-fabsf(max - other.max));
    return max < other.max ? ExpSum{other.max, sum * shrink + other.sum}
                           : ExpSum{max, other.sum * shrink + sum};
  }

  BEVATRON_ANYWHERE float log() const { return max + logf(sum); }
};

BEVATRON_ANYWHERE Chunk exp_of(const Chunk& x) {
  return chunk_of([&](int i) { return quick_exp(x[i]); });
}

/// cap tanh(scale x / cap), or scale x if the cap is 0.
struct SoftCap {
  SoftCap(double scale_by, double cap_at)
      : scale(static_cast<float>(scale_by)), cap(static_cast<float>(cap_at)) {}
  explicit SoftCap(const LogitOptions& options) : SoftCap(options.scale, options.soft_cap) {}

  BEVATRON_ANYWHERE Activated of(const Chunk& x) const {
    if (cap == 0) return {x * scale, repeated(scale)};
    const float inner = scale / cap;
    const Chunk share = chunk_of([&](int i) { return tanhf(x[i] * inner); });
    return {share * cap, (repeated(1) - share * share) * scale};
  }

  float scale;
  float cap;
};

struct AdjustLogits {
  SoftCap adjustment;
  View logits;

  Extent extent() const { return logits.extent(); }

  template <class Access>
  BEVATRON_ANYWHERE void at(Access, int64_t row, int64_t chunk) const {
    const int64_t col = chunk * kChunk;
    Access::store(logits, row, col, adjustment.of(Access::load(logits, row, col)).value);
  }
};

/// A vocabulary is seldom whole chunks, so the last, partial one is left to General.
inline DType packing_of_whole_chunks(View view) {
  view.cols -= view.cols % kChunk;
  return packing_of({view});
}

struct SoftmaxStats {
  SoftCap adjustment;
  View logits;
  const int32_t* labels;
  int64_t first_id;
  View stats;

  Extent extent() const { return logits.extent(); }
  DType packing() const { return packing_of_whole_chunks(logits); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t token) const {
    const int64_t whole = logits.cols / kChunk;
    const ExpSum front = team_sum(team, whole, [&](int64_t i) {
      return ExpSum::of(adjustment.of(Access::load(logits, token, i * kChunk)).value);
    });
    team.once([&] {
      ExpSum all = front;
      if (const int64_t rest = logits.cols % kChunk; rest > 0) {
        const Chunk last = adjustment.of(General::load(logits, token, whole * kChunk)).value;
        all = all + ExpSum::of(first_of(last, rest, -INFINITY));
      }
      const int64_t label = labels[token] - first_id;
      const bool held = label >= 0 && label < logits.cols;
      *stats.at<float>(token, stat_max) = all.max;
      *stats.at<float>(token, stat_exp_sum) = all.sum;
      const float product = held ? General::element(logits, token, label) : 0;
      *stats.at<float>(token, stat_label_logit) = adjustment.of(repeated(product)).value[0];
    });
  }
};

struct CrossEntropy {
  SoftCap adjustment;
  View logits;
  const int32_t* labels;
  int64_t first_id;
  View stats;
  const float* mask;
  double* losses;  ///< [tokens]
  bool gradient;
  float gradient_scale;

  Extent extent() const { return {logits.rows, gradient ? chunks_in(logits.cols) : 0}; }
  DType packing() const { return packing_of_whole_chunks(logits); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t token) const {
    ExpSum all;
    float label_logit = 0;
    for (int64_t row = token; row < stats.rows; row += logits.rows) {
      all = all + ExpSum{*stats.at<float>(row, stat_max), *stats.at<float>(row, stat_exp_sum)};
      label_logit += *stats.at<float>(row, stat_label_logit);
    }
    const float log_sum = all.log();
    const float weight = mask[token];
    team.once([&] { losses[token] = weight == 0 ? 0 : weight * (log_sum - label_logit); });
    if (!gradient) return;

    const int64_t label = labels[token] - first_id;
    const auto replace = [&]<class Way>(Way, int64_t col) {
      const Activated logit = adjustment.of(Way::load(logits, token, col));
      const Chunk probability = exp_of(logit.value - log_sum);
      const auto place = static_cast<int>(label - col);
      const Chunk target = chunk_of([&](int i) { return i == place ? 1.0F : 0.0F; });
      Way::store(logits, token, col,
                 (probability - target) * logit.slope * (weight * gradient_scale));
    };
    const int64_t whole = logits.cols / kChunk;
    team.each(whole, [&](int64_t i) { replace(Access{}, i * kChunk); });
    if (logits.cols % kChunk != 0) team.once([&] { replace(General{}, whole * kChunk); });
  }
};

}  // namespace bevatron::cuda::kernels
