#include <cmath>
#include <limits>
#include <numeric>

#include "backend/cpu/cpu_backend.h"

namespace bevatron::cpu {
namespace {

/// The column of the token's label, or -1 if another shard has it.
int64_t label_column(const LogitShard& shard, int64_t token) {
  const int64_t col = *shard.labels.data<int32_t>(token) - shard.first_id;
  return col >= 0 && col < shard.logits.cols() ? col : -1;
}

/// A token's statistics over the whole vocabulary, or over one shard.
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

/// The adjustment of a product that has been scaled already, and its slope by the product.
struct Capped {
  Capped(const LogitOptions& options, double scaled) : logit(scaled), slope(options.scale) {
    if (options.soft_cap <= 0) return;
    const double share = std::tanh(scaled / options.soft_cap);
    logit = options.soft_cap * share;
    slope *= 1 - share * share;
  }

  double logit;
  double slope;
};

/// One token's row of a shard.
class LogitRow {
 public:
  LogitRow(const RowBlock& block, const LogitShard& shard, TypedRows rows, int64_t index)
      : block_(block),
        options_(shard.options),
        values_(rows.row<std::byte>(index)),
        ids_(shard.logits.cols()),
        label_(label_column(shard, block.first + index)) {}

  /// The optional `terms` are those that write_gradient() takes.
  Softmax measure(float* terms) const {
    if (ids_ == 0) return {};
    const float largest = block_.kernels.largest(values_, static_cast<float>(options_.scale), ids_);
    const auto max = static_cast<float>(Capped(options_, largest).logit);
    return {max, find_terms(max, terms), label_ >= 0 ? label().logit : 0};
  }

  double find_terms(float max, float* terms) const {
    return block_.kernels.exponentials(options_, values_, max, terms, ids_);
  }

  void write_gradient(const Softmax& softmax, const float* terms, double weight) const {
    float at_label = 0;
    if (label_ >= 0) {
      const Capped own = label();
      at_label = static_cast<float>(weight * own.slope *
                                    (std::exp(own.logit - softmax.max) / softmax.exp_sum - 1));
    }
    block_.kernels.store_scaled(terms, static_cast<float>(weight / softmax.exp_sum), values_, ids_);
    if (label_ >= 0) convert().narrow({&at_label, 1}, {1, 1}, block_.dtype, label_address(), 1);
  }

 private:
  const ConvertKernels& convert() const { return block_.worker.kernels.convert; }
  std::byte* label_address() const { return values_ + label_ * size_of(block_.dtype); }
  Capped label() const {
    float product = 0;
    convert().widen(block_.dtype, label_address(), 1, {1, 1}, {&product, 1});
    return {options_, static_cast<float>(options_.scale) * product};
  }

  const RowBlock& block_;
  const LogitOptions& options_;
  std::byte* values_;
  int64_t ids_;
  int64_t label_;
};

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
  for_blocks(team_, RowType(team_.kernels(), {&logits}), logits.shape(), [&](RowBlock& block) {
    const TypedRows rows = block.read(logits);
    for (int64_t r = 0; r < block.rows; ++r) {
      const Softmax softmax = LogitRow(block, op.shard, rows, r).measure(nullptr);
      auto* out = op.stats.data<float>(block.first + r);
      out[stat_max] = softmax.max;
      out[stat_exp_sum] = static_cast<float>(softmax.exp_sum);
      out[stat_label_logit] = static_cast<float>(softmax.label_logit);
    }
  });
}

void CpuBackend::compute(const CrossEntropy& op) {
  const Tensor& logits = op.shard.logits;
  const Tensor losses = op.losses ? op.losses : empty(DType::f64, {logits.rows()});
  for_blocks(team_, RowType(team_.kernels(), {&logits}), logits.shape(), [&](RowBlock& block) {
    TypedRows rows;
    if (op.gradient || !op.stats) rows = op.gradient ? block.modify(logits) : block.read(logits);
    // The exponentials wait here for their sum, so that each is computed once.
    float* terms =
        op.gradient ? block.worker.scratch(round_up(logits.cols(), kColumnGroup)) : nullptr;
    for (int64_t r = 0; r < block.rows; ++r) {
      const int64_t token = block.first + r;
      const LogitRow row(block, op.shard, rows, r);
      const Softmax softmax =
          op.stats ? combine_shards(op.stats, token, logits.rows()) : row.measure(terms);
      const float weight = *op.mask.data<float>(token);
      *losses.data<double>(token) =
          weight != 0 ? weight * (std::log(softmax.exp_sum) + softmax.max - softmax.label_logit)
                      : 0;
      if (!op.gradient) continue;
      if (op.stats) row.find_terms(softmax.max, terms);
      row.write_gradient(softmax, terms, weight * op.gradient_scale);
    }
  });
  const auto terms = losses.values<double>();
  *op.total.data<double>() += std::accumulate(terms.begin(), terms.end(), 0.0);
}

}  // namespace bevatron::cpu
