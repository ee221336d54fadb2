#pragma once

#include <memory>

#include "nn/context.h"
#include "nn/mixer_options.h"

namespace bevatron {

class HeadTrade;
class SpreadAttention;

/// One pass of an Attention op, with what its backward pass needs. All that goes in and comes out
/// has this rank's tokens. Under context parallelism it reaches the other ranks' as `exchange`
/// says, and so all that it does is collective.
class AttentionCore {
 public:
  /// `op` has no results yet, and need not have its keys and values.
  AttentionCore(Backend& backend, const Pass& pass, ContextExchange exchange, Attention op);

  void set_keys(const Tensor& key, const Tensor& value);
  void drop_keys() { op_.key = op_.value = {}; }
  /// They are those that it was made with.
  void restore_queries(const Tensor& query);
  void drop_queries() { op_.query = {}; }

  bool has_results() const { return static_cast<bool>(heads_); }
  /// The op's output. It is computed unless it still has its results.
  const Tensor& heads();
  void drop_results() { heads_ = op_.out = op_.log_sum = {}; }

  void backward(const AttentionGrads& grads);

 private:
  void run_backward(const AttentionGrads& grads) const;
  /// Replaces `query`, if it is given, and the keys and values, if they are, by what they trade
  /// for.
  void trade(const Tensor& query, const Tensor& key, const Tensor& value);
  GradientSink own_part(const GradientSink& sinks) const;

  Backend& backend_;
  std::shared_ptr<ContextSplit> split_;  ///< It owns the next two, which may be null.
  const SpreadAttention* spread_ = nullptr;
  const HeadTrade* trade_ = nullptr;
  Attention op_;  ///< After any trade.
  Shape shape_;   ///< Of the queries before it.
  /// How often each key head is repeated for the trade, so that every rank's heads have theirs.
  int64_t key_copies_ = 1;
  Tensor heads_;
};

}  // namespace bevatron
