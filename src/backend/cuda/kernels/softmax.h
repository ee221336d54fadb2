#pragma once

#include <cfloat>

#include "backend/cuda/kernels/access.h"
#include "backend/cuda/kernels/team.h"

// The softmax of the loss, and that of composed attention.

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

/// A vocabulary is seldom whole chunks, so the last, partial one is left to General.
inline DType packing_of_whole_chunks(View view) {
  view.cols -= view.cols % kChunk;
  return packing_of({view});
}

struct SoftmaxStats {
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
      return ExpSum::of(Access::load(logits, token, i * kChunk));
    });
    team.once([&] {
      ExpSum all = front;
      if (const int64_t rest = logits.cols % kChunk; rest > 0) {
        const Chunk last = General::load(logits, token, whole * kChunk);
        all = all + ExpSum::of(first_of(last, rest, -INFINITY));
      }
      const int64_t label = labels[token] - first_id;
      const bool held = label >= 0 && label < logits.cols;
      *stats.at<float>(token, stat_max) = all.max;
      *stats.at<float>(token, stat_exp_sum) = all.sum;
      *stats.at<float>(token, stat_label_logit) = held ? General::element(logits, token, label) : 0;
    });
  }
};

struct CrossEntropy {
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
      const Chunk probability = exp_of(Way::load(logits, token, col) - log_sum);
      const auto place = static_cast<int>(label - col);
      const Chunk target = chunk_of([&](int i) { return i == place ? 1.0F : 0.0F; });
      Way::store(logits, token, col, (probability - target) * (weight * gradient_scale));
    };
    const int64_t whole = logits.cols / kChunk;
    team.each(whole, [&](int64_t i) { replace(Access{}, i * kChunk); });
    if (logits.cols % kChunk != 0) team.once([&] { replace(General{}, whole * kChunk); });
  }
};

/// The scores of a block of queries of one segment, for one head of each group: row
/// group * queries + i is query first_query + i of head group * heads_per_group + member.
struct ScoreBlock {
  View scores;  ///< fp32 [groups * queries, keys], not yet scaled.
  float scale;
  int64_t queries;
  int64_t first_query;
  int64_t heads_per_group;
  int64_t member;
  /// How many keys the block's first query sees. Each later query sees one more, up to all.
  int64_t first_visible;
  DropoutMask dropout;
  int64_t first_head;
  View log_sum;

  BEVATRON_ANYWHERE int64_t query(int64_t row) const { return first_query + row % queries; }
  BEVATRON_ANYWHERE int64_t head(int64_t row) const {
    return row / queries * heads_per_group + member;
  }
  BEVATRON_ANYWHERE int64_t visible(int64_t row) const {
    return smaller(first_visible + row % queries, scores.cols);
  }
  BEVATRON_ANYWHERE RandomKey stream(int64_t row) const {
    return dropout ? dropout.stream(query(row)).with(first_head + head(row)) : RandomKey{};
  }
  BEVATRON_ANYWHERE Chunk masked(int64_t row, int64_t col, int64_t keys_seen) const {
    return first_of(Floats::load(scores, row, col) * scale, keys_seen - col, -INFINITY);
  }
  BEVATRON_ANYWHERE Chunk kept(RandomKey stream, int64_t col) const {
    return dropout ? dropout.factors(stream, col) : repeated(1);
  }
};

struct AttentionWeights {
  ScoreBlock block;
  View weights;  ///< After dropout, shaped like the scores.

  Extent extent() const { return weights.extent(); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t row) const {
    const int64_t visible = block.visible(row);
    const float log_sum = team_sum(team, chunks_in(visible), [&](int64_t i) {
                            return ExpSum::of(block.masked(row, i * kChunk, visible));
                          }).log();
    team.once([&] { *block.log_sum.at<float>(block.head(row), block.query(row)) = log_sum; });
    const RandomKey stream = block.stream(row);
    team.each(chunks_in(weights.cols), [&](int64_t i) {
      const int64_t col = i * kChunk;
      const Chunk probability = exp_of(block.masked(row, col, visible) - log_sum);
      Access::store(weights, row, col, probability * block.kept(stream, col));
    });
  }
};

struct AttentionWeightsBackward {
  ScoreBlock block;
  View out;
  View out_grad;
  int64_t head_size;
  View weight_grads;  ///< fp32: out_grad v^T.
  View weights;       ///< Written, as are the next.
  View score_grads;

  Extent extent() const { return weights.extent(); }

  template <class Access, class Team>
  BEVATRON_ANYWHERE void on(Access, const Team& team, int64_t row) const {
    const int64_t query = block.query(row);
    const int64_t head = block.head(row);
    // The mean of the weights' gradients under the softmax is the output's dot its gradient.
    const float mean = team_sum(team, chunks_in(head_size), [&](int64_t i) {
      const int64_t col = head * head_size + i * kChunk;
      const int64_t count = head_size - i * kChunk;
      return sum_of(Access::load(out, query, col, count) *
                    Access::load(out_grad, query, col, count));
    });
    const float log_sum = *block.log_sum.at<float>(head, query);
    const int64_t visible = block.visible(row);
    const RandomKey stream = block.stream(row);
    team.each(chunks_in(weights.cols), [&](int64_t i) {
      const int64_t col = i * kChunk;
      const Chunk probability = exp_of(block.masked(row, col, visible) - log_sum);
      const Chunk kept = block.kept(stream, col);
      const Chunk grad = Floats::load(weight_grads, row, col) * kept;
      Access::store(weights, row, col, probability * kept);
      Access::store(score_grads, row, col, probability * (grad - mean) * block.scale);
    });
  }
};

}  // namespace bevatron::cuda::kernels
