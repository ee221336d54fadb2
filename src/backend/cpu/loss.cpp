#include <cmath>
#include <limits>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {
namespace {

/// The column of the token's label, or -1 if another shard has it.
int64_t label_column(const LogitShard& shard, int64_t token) {
  const int64_t col = *shard.labels.data<int32_t>(token) - shard.first_id;
  return col >= 0 && col < shard.logits.cols() ? col : -1;
}

/// A token's statistics over the whole vocabulary.
struct Softmax {
  float max = -std::numeric_limits<float>::infinity();
  double exp_sum = 0;
  double label_logit = 0;
};

Softmax combine_shards(const Tensor& stats, int64_t token, int64_t tokens) {
  Softmax whole;
  for (int64_t row = token; row < stats.rows(); row += tokens) {
    whole.max = std::max(whole.max, stats.data<float>(row)[stat_max]);
  }
  for (int64_t row = token; row < stats.rows(); row += tokens) {
    const auto* shard = stats.data<float>(row);
    whole.exp_sum += shard[stat_exp_sum] * std::exp(double{shard[stat_max]} - whole.max);
    whole.label_logit += shard[stat_label_logit];
  }
  return whole;
}

/// The slope of the adjustment at x.
float logit_slope(const LogitOptions& options, float x) {
  const double share = options.soft_cap > 0 ? std::tanh(options.scale * x / options.soft_cap) : 0;
  return static_cast<float>(options.scale * (1 - share * share));
}

}  // namespace

void CpuBackend::compute(const AdjustLogits& op) {
  const Tensor& logits = op.logits;
  team_.for_rows(logits.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    float* buffer = worker.scratch_for(logits, logits.cols());
    for (int64_t token = first; token < end; ++token) {
      float* row = Worker::output(logits, token, buffer);
      worker.kernels.softmax.adjust(op.options, worker.read_row(logits, token, buffer), row,
                                    logits.cols());
      worker.write_row(row, logits, token);
    }
  });
}

void CpuBackend::compute(const SoftmaxStats& op) {
  const Tensor& logits = op.shard.logits;
  team_.for_rows(logits.shape(), [&](Worker& worker, int64_t first, int64_t end) {
    float* buffer = worker.scratch(logits.cols());
    for (int64_t token = first; token < end; ++token) {
      const float* row = worker.read_row(logits, token, buffer);
      if (op.shard.options.changes_logits()) {
        worker.kernels.softmax.adjust(op.shard.options, row, buffer, logits.cols());
        row = buffer;
      }
      const SoftmaxState state = worker.kernels.softmax.stats(row, logits.cols());
      const int64_t label = label_column(op.shard, token);
      auto* out = op.stats.data<float>(token);
      out[stat_max] = state.max;
      out[stat_exp_sum] = state.sum;
      out[stat_label_logit] = label >= 0 ? row[label] : 0;
    }
  });
}

void CpuBackend::compute(const CrossEntropy& op) {
  const Tensor& logits = op.shard.logits;
  const auto mask = op.mask.values<float>();
  constexpr int64_t kTokensPerTask = 16;
  sum_ranges(
      logits.rows(), kTokensPerTask, op.total, [&](Worker& worker, int64_t first, int64_t end) {
        float* buffer = worker.scratch_for(logits, logits.cols());
        double loss = 0;
        for (int64_t token = first; token < end; ++token) {
          const Softmax softmax = combine_shards(op.stats, token, logits.rows());
          const double term =
              mask[token] != 0
                  ? mask[token] * (std::log(softmax.exp_sum) + softmax.max - softmax.label_logit)
                  : 0;
          loss += term;
          if (op.losses) *op.losses.data<double>(token) = term;
          if (!op.gradient) continue;
          const float weight = mask[token] * op.gradient_scale;
          const float* values = worker.read_row(logits, token, buffer);
          const int64_t label = label_column(op.shard, token);
          const float label_slope = label >= 0 ? logit_slope(op.shard.options, values[label]) : 0;
          float* row = Worker::output(logits, token, buffer);
          worker.kernels.softmax.exp_slope(op.shard.options, values, softmax.max,
                                           static_cast<float>(weight / softmax.exp_sum), row,
                                           logits.cols());
          if (label >= 0) row[label] -= weight * label_slope;
          worker.write_row(row, logits, token);
        }
        return loss;
      });
}

}  // namespace bevatron::cpu
