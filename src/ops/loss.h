#pragma once

#include "ops/op.h"
#include "ops/options.h"

namespace bevatron {

/// Replaces the output layer's products by the logits that they stand for. The loss needs no such
/// pass, since its ops adjust each value as they read it.
struct AdjustLogits {
  LogitOptions options;
  Tensor logits;

  auto operands() { return std::tie(logits); }
  OpCost cost() const { return pass_over("logits, adjustment", logits, logits); }
  void reference() const;
  static Check check();
};

/// The columns of a row of softmax statistics.
enum SoftmaxStat : int { stat_max, stat_exp_sum, stat_label_logit, stat_count };

/// One rank's share of the logits: column c stands for the id first_id + c.
struct LogitShard {
  Tensor logits;  ///< [tokens, ids]; a shard may have no ids.
  Tensor labels;  ///< int32 [tokens]
  int64_t first_id = 0;
  LogitOptions options;  ///< `logits`, and their gradient, are those before the adjustment.

  auto operands() { return std::tie(logits, labels); }
};

struct SoftmaxStats {
  LogitShard shard;
  /// fp32 [tokens, stat_count]. The label's logit is 0 where another shard has it.
  Tensor stats;

  auto operands() { return std::tie(shard, stats); }
  OpCost cost() const { return pass_over("loss, statistics", shard.logits); }
  void reference() const;
  static Check check();
};

/// Adds the sum of mask * loss to `total`. With `gradient`, also replaces the logits by the
/// gradient of gradient_scale times that sum.
struct CrossEntropy {
  LogitShard shard;
  /// fp32 [shards * tokens, stat_count]: SoftmaxStats of every shard in turn. A shard that has all
  /// ids can do without.
  Tensor stats;
  Tensor mask;   ///< fp32 [tokens]
  Tensor total;  ///< fp64 [1]
  bool gradient = false;
  float gradient_scale = 1;
  Tensor losses;  ///< Optional fp64 [tokens]: each token's term of that sum.

  auto operands() { return std::tie(shard, stats, mask, total, losses); }
  OpCost cost() const;
  void reference() const;
};

}  // namespace bevatron
