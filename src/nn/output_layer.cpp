#include "nn/output_layer.h"

#include <algorithm>

#include "base/numbers.h"

namespace bevatron {

Tensor OutputLayer::logits(const Tensor& x, DType dtype) const {
  // Rows start on cache lines, whatever the size of the vocabulary.
  const int64_t ids = weight_.shape().rows;
  Tensor out = context_.backend.empty(dtype, {x.rows(), round_up(ids, 32)}).slice_cols(0, ids);
  context_.backend.matmul({.a = x, .b = weight_.value(), .out = out, .transpose_b = true});
  return out;
}

void OutputLayer::add_loss(const Pass& pass, const Var& x, const LossTarget& target) const {
  Backend& backend = context_.backend;
  const TensorParallel& tp = context_.tp;
  const bool gradient = pass.tape->recording();
  const Tensor input = tp.gather_tokens(x.value).wait();
  const Tensor input_grad = gradient ? backend.empty_like(input) : Tensor();

  // Every chunk passes over the whole weight and its gradient, so chunks are few and equal.
  const int64_t tokens = input.rows();
  const int64_t step = ceil_div(tokens, ceil_div(tokens * weight_.reserved_rows(), chunk_logits_));
  for (int64_t first = 0; first < tokens; first += step) {
    const int64_t count = std::min(step, tokens - first);
    const Tensor chunk = input.slice_rows(first, count);
    const LogitShard shard{logits(chunk, input.dtype()), target.labels.slice_rows(first, count),
                           weight_.first_row()};
    const Tensor stats = backend.empty(DType::f32, {count, stat_count});
    backend.softmax_stats(shard, stats);
    backend.cross_entropy({shard, tp.gather_blocks(stats).wait(),
                           target.mask.slice_rows(first, count), target.total, gradient,
                           target.gradient_scale});
    if (!gradient) continue;
    backend.matmul({shard.logits, weight_.value(), input_grad.slice_rows(first, count)});
    const GradientSink sink = weight_.gradient();
    backend.matmul({.a = shard.logits,
                    .b = chunk,
                    .out = sink.sum,
                    .transpose_a = true,
                    .addend = sink.accumulate ? sink.sum : Tensor()});
  }
  if (gradient) x.grad.add(backend, tp.sum_partials(input_grad).wait());
}

}  // namespace bevatron
