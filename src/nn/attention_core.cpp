#include "nn/attention_core.h"

#include <numeric>

#include "nn/context_parallel/context_split.h"

namespace bevatron {
namespace {

/// Each head's copy of that number, as [rows * heads, head_size].
Tensor copy_of_heads(const Tensor& repeated, int64_t head_size, int64_t copies, int64_t copy) {
  const int64_t width = copies * head_size;
  return repeated.reshape({repeated.count() / width, width})
      .slice_cols(copy * head_size, head_size);
}

Tensor repeat_heads(Backend& backend, const Tensor& x, int64_t head_size, int64_t copies) {
  if (copies == 1) return x;
  const Tensor dense = backend.empty_like(x);
  backend.run(Copy{x, dense});
  Tensor repeated = backend.empty(x.dtype(), {x.rows(), x.cols() * copies});
  for (int64_t copy = 0; copy < copies; ++copy) {
    backend.run(Copy{copy_of_heads(dense, head_size, 1, 0),
                     copy_of_heads(repeated, head_size, copies, copy)});
  }
  return repeated;
}

void sum_repeated_heads(Backend& backend, const Tensor& repeated, int64_t head_size,
                        const Tensor& out) {
  const int64_t copies = repeated.cols() / out.cols();
  const Tensor sum = backend.empty(DType::f32, {out.count() / head_size, head_size});
  for (int64_t copy = 0; copy < copies; ++copy) {
    backend.run(DropoutAdd{.x = copy_of_heads(repeated, head_size, copies, copy),
                           .residual = copy > 0 ? sum : Tensor(),
                           .out = sum});
  }
  backend.run(Copy{sum.reshape(out.shape()), out});
}

}  // namespace

AttentionCore::AttentionCore(Backend& backend, const Pass& pass, ContextExchange exchange,
                             Attention op)
    : backend_(backend), split_(pass.split), op_(std::move(op)), shape_(op_.query.shape()) {
  if (!split_) return;
  spread_ = &split_->attention(exchange, op_);
  const ContextSplit::Arrangement& arrangement = split_->arrangement(exchange);
  if (!arrangement.trade) return;
  trade_ = &*arrangement.trade;
  const int64_t heads = op_.heads() / trade_->size();
  op_.first_head += trade_->rank() * heads;
  if (op_.sinks) op_.sinks = op_.sinks.slice_rows(trade_->rank() * heads, heads);
  op_.dropout.token_keys = arrangement.token_keys;
  trade(op_.query, op_.key, op_.value);
}

void AttentionCore::set_keys(const Tensor& key, const Tensor& value) {
  op_.key = key;
  op_.value = value;
  if (trade_ != nullptr) trade({}, key, value);
}

void AttentionCore::restore_queries(const Tensor& query) {
  op_.query = query;
  if (trade_ != nullptr) trade(query, {}, {});
}

void AttentionCore::trade(const Tensor& query, const Tensor& key, const Tensor& value) {
  std::vector<Tensor> parts;
  if (query) parts.push_back(query);
  if (key) {
    const int64_t per_key = shape_.cols / key.cols();
    key_copies_ = per_key / std::gcd(per_key, shape_.cols / op_.head_size / trade_->size());
    for (const Tensor& part : {key, value})
      parts.push_back(repeat_heads(backend_, part, op_.head_size, key_copies_));
  }
  const Tensor traded = trade_->to_heads(parts);
  const int64_t query_width = query ? shape_.cols / trade_->size() : 0;
  if (query) op_.query = traded.slice_cols(0, query_width);
  if (!key) return;
  const Tensor pairs = traded.slice_cols(query_width, traded.cols() - query_width);
  op_.key = keys_of(pairs);
  op_.value = values_of(pairs);
}

const Tensor& AttentionCore::heads() {
  if (heads_) return heads_;
  op_.out = backend_.empty_like(op_.query);
  op_.log_sum = backend_.empty(DType::f32, {op_.heads(), op_.query.rows()});
  spread_ != nullptr ? spread_->forward(op_) : backend_.run(op_);
  heads_ = trade_ != nullptr ? backend_.empty(op_.out.dtype(), shape_) : op_.out;
  if (trade_ != nullptr) trade_->to_tokens(op_.out, {heads_});
  return heads_;
}

void AttentionCore::backward(const AttentionGrads& grads) {
  heads();
  if (trade_ == nullptr) return run_backward(grads);
  const int64_t query_width = op_.query.cols();
  const int64_t pair_width = 2 * op_.key.cols();
  const Tensor all = backend_.empty(heads_.dtype(), {op_.query.rows(), query_width + pair_width});
  const Tensor pairs = all.slice_cols(query_width, pair_width);
  run_backward({trade_->to_heads({grads.out}), all.slice_cols(0, query_width), keys_of(pairs),
                values_of(pairs), own_part(grads.sinks)});
  if (key_copies_ == 1) return trade_->to_tokens(all, {grads.query, grads.key, grads.value});

  const Tensor keys = backend_.empty(all.dtype(), {shape_.rows, grads.key.cols() * key_copies_});
  const Tensor values = backend_.empty_like(keys);
  trade_->to_tokens(all, {grads.query, keys, values});
  sum_repeated_heads(backend_, keys, op_.head_size, grads.key);
  sum_repeated_heads(backend_, values, op_.head_size, grads.value);
}

void AttentionCore::run_backward(const AttentionGrads& grads) const {
  spread_ != nullptr ? spread_->backward(op_, grads) : backend_.run(AttentionBackward{op_, grads});
}

// The other heads' parts come with the sum of the ranks' gradients.
GradientSink AttentionCore::own_part(const GradientSink& sinks) const {
  if (!sinks.sum) return {};
  if (!sinks.accumulate) backend_.run(Fill{sinks.sum, 0});
  return {sinks.sum.slice_rows(trade_->rank() * op_.heads(), op_.heads()), true};
}

}  // namespace bevatron
