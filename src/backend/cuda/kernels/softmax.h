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

/// One rank's logits.
struct Logits {
  explicit Logits(const LogitShard& shard)
      : adjustment(shard.options),
        values(shard.logits),
        labels(array_of<int32_t>(shard.labels)),
        first_id(shard.first_id) {}

  SoftCap adjustment;
  View values;
  const int32_t* labels;
  int64_t first_id;

  struct Stats {
    ExpSum exponentials;
    float label_logit = 0;

    BEVATRON_ANYWHERE Stats operator+(const Stats& other) const {
      return {exponentials + other.exponentials, label_logit + other.label_logit};
    }
  };

  /// Once a lane has them, no other still reads the row.
  template <class Access, class Team>
  BEVATRON_ANYWHERE Stats stats_of(const Team& team, int64_t token) const {
    const int64_t whole = values.cols / kChunk;
    const Stats rest = team_sum(team, 1, [&](int64_t) {
      Stats found;
      if (const int64_t count = values.cols % kChunk; count > 0) {
        const Chunk last = adjustment.of(General::load(values, token, whole * kChunk)).value;
        found.exponentials = ExpSum::of(first_of(last, count, -INFINITY));
      }
      if (const int64_t label = labels[token] - first_id; label >= 0 && label < values.cols)
        found.label_logit =
            adjustment.of(repeated(General::element(values, token, label))).value[0];
      return found;
    });
    const ExpSum front = team_sum(team, whole, [&](int64_t i) {
      return ExpSum::of(adjustment.of(Access::load(values, token, i * kChunk)).value);
    });
    return Stats{front} + rest;
  }
};

struct SoftmaxStats {
  Logits logits;
  View stats;

  Extent extent() const { return logits.values.extent(); }
  DType packing() const { return packing_of_whole_chunks(logits.values); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t token) const {
    const Logits::Stats found = logits.stats_of<Access>(team, token);
    team.once([&] {
      *stats.at<float>(token, stat_max) = found.exponentials.max;
      *stats.at<float>(token, stat_exp_sum) = found.exponentials.sum;
      *stats.at<float>(token, stat_label_logit) = found.label_logit;
    });
  }
};

struct CrossEntropy {
  Logits shard;
  View stats;  ///< Without them it reads each row twice, the second time from the cache.
  const float* mask;
  double* losses;  ///< [tokens]
  bool gradient;
  float gradient_scale;

  Extent extent() const {
    return {shard.values.rows, gradient || !stats ? chunks_in(shard.values.cols) : 0};
  }
  DType packing() const { return packing_of_whole_chunks(shard.values); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t token) const {
    const View& logits = shard.values;
    Logits::Stats all = stats ? Logits::Stats{} : shard.stats_of<Access>(team, token);
    for (int64_t row = token; row < stats.rows; row += logits.rows) {
      all = all +
            Logits::Stats{{*stats.at<float>(row, stat_max), *stats.at<float>(row, stat_exp_sum)},
                          *stats.at<float>(row, stat_label_logit)};
    }
    const float log_sum = all.exponentials.log();
    const float weight = mask[token];
    team.once([&] { losses[token] = weight == 0 ? 0 : weight * (log_sum - all.label_logit); });
    if (!gradient) return;

    const int64_t label = shard.labels[token] - shard.first_id;
    const auto replace = [&]<class Way>(Way, int64_t col) {
      const Activated logit = shard.adjustment.of(Way::load(logits, token, col));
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
