#include "nn/output_layer.h"

#include <algorithm>
#include <vector>

#include "base/numbers.h"

namespace bevatron {
namespace {

/// Below one masked token in this many, selecting saves too little to be worth shapes that vary.
constexpr int64_t kMaskedOneIn = 16;
/// A GPU multiplies so much faster than it reads that a chunk needs thousands of tokens to pay for
/// its pass over the weight's gradient.
constexpr int64_t kGpuChunkFactor = 8;

/// Row i is rows[ids[i]], or zero for an id of -1. Absent ids select all.
Tensor select_rows(Backend& backend, const Tensor& rows, const Tensor& ids) {
  if (!ids) return rows;
  Tensor selected = backend.empty(rows.dtype(), {ids.rows(), rows.cols()});
  backend.run(GatherRows{{rows, ids}, selected});
  return selected;
}

}  // namespace

LossTarget make_loss_target(Backend& backend, std::span<const int32_t> labels,
                            std::span<const float> mask, const Tensor& total,
                            float gradient_scale) {
  const int64_t masked = std::ranges::count(mask, 0.0F);
  if (masked * kMaskedOneIn < std::ssize(mask)) {
    return {upload(backend, labels), upload(backend, mask), total, gradient_scale};
  }
  std::vector<int32_t> scored;
  std::vector<int32_t> scored_labels;
  std::vector<float> scored_mask;
  std::vector<int32_t> places(mask.size(), -1);
  // If all are masked, the first stands in for them, so that no op or collective is empty.
  const int32_t end = masked == std::ssize(mask) ? 1 : static_cast<int32_t>(mask.size());
  for (int32_t token = 0; token < end; ++token) {
    if (mask[token] == 0 && end > 1) continue;
    places[token] = static_cast<int32_t>(scored.size());
    scored.push_back(token);
    scored_labels.push_back(labels[token]);
    scored_mask.push_back(mask[token]);
  }
  return {.labels = upload(backend, scored_labels),
          .mask = upload(backend, scored_mask),
          .total = total,
          .gradient_scale = gradient_scale,
          .scored = upload(backend, scored),
          .places = upload(backend, places)};
}

Tensor OutputLayer::products(const Tensor& x, DType dtype) const {
  // Rows start on cache lines, whatever the size of the vocabulary.
  const int64_t ids = weight_.shape().rows;
  Tensor out = context_.backend.empty(dtype, {x.rows(), round_up(ids, 32)}).slice_cols(0, ids);
  context_.backend.run(Matmul{.a = x, .b = weight_.value(), .out = out, .transpose_b = true});
  return out;
}

Tensor OutputLayer::logits(const Tensor& x, DType dtype) const {
  Tensor out = products(x, dtype);
  if (options_.changes_logits()) context_.backend.run(AdjustLogits{options_, out});
  return out;
}

Tensor OutputLayer::score(const Tensor& input, const LossTarget& target, bool gradient,
                          const Tensor& losses) const {
  Backend& backend = context_.backend;
  const TensorParallel& tp = context_.tp;
  Tensor input_grad = gradient ? backend.empty_like(input) : Tensor();

  // Every chunk passes over the whole weight and its gradient, so chunks are few and equal.
  const int64_t tokens = input.rows();
  const int64_t limit = chunk_logits_ * (backend.async() != nullptr ? kGpuChunkFactor : 1);
  const int64_t step = ceil_div(tokens, ceil_div(tokens * weight_.reserved_rows(), limit));
  for (int64_t first = 0; first < tokens; first += step) {
    const int64_t count = std::min(step, tokens - first);
    const Tensor chunk = input.slice_rows(first, count);
    const LogitShard shard{products(chunk, input.dtype()), target.labels.slice_rows(first, count),
                           weight_.first_row(), options_};
    const Tensor stats = backend.empty(DType::f32, {count, stat_count});
    backend.run(SoftmaxStats{shard, stats});
    backend.run(CrossEntropy{
        shard, tp.gather_blocks(stats).wait(), target.mask.slice_rows(first, count), target.total,
        gradient, target.gradient_scale, losses ? losses.slice_rows(first, count) : Tensor()});
    if (!gradient) continue;
    backend.run(Matmul{shard.logits, weight_.value(), input_grad.slice_rows(first, count)});
    if (weight_.frozen() || !trains_weight_) continue;
    const GradientSink sink = weight_.gradient();
    backend.run(Matmul{.a = shard.logits,
                       .b = chunk,
                       .out = sink.sum,
                       .transpose_a = true,
                       .addend = sink.accumulate ? sink.sum : Tensor()});
  }
  return input_grad;
}

void OutputLayer::add_loss(const Pass& pass, const Var& x, const LossTarget& target) const {
  Backend& backend = context_.backend;
  const TensorParallel& tp = context_.tp;
  const Tensor input = select_rows(backend, tp.gather_tokens(x.value).wait(), target.scored);
  const Tensor grad = score(input, target, pass.tape->recording());
  if (grad) x.grad.add(backend, tp.sum_partials(select_rows(backend, grad, target.places)).wait());
}

Var OutputLayer::log_probabilities(const Pass& pass, const Var& x, const Tensor& labels) const {
  Backend& backend = context_.backend;
  const TensorParallel& tp = context_.tp;
  const Tensor minus_ones = backend.empty(DType::f32, labels.shape());
  backend.run(Fill{minus_ones, -1});
  const Tensor unused_total = backend.zeros(DType::f64, {1});
  Var y = pass.tape->track(backend.empty(DType::f64, labels.shape()));
  score(tp.gather_tokens(x.value).wait(), {labels, minus_ones, unused_total}, false, y.value);

  pass.tape->record([=, this, &backend, &tp, saved_x = x.save(), x_grad = x.grad, y_grad = y.grad] {
    const Tensor grad =
        score(tp.gather_tokens(saved_x()).wait(), {labels, y_grad.take(), unused_total, -1}, true);
    x_grad.add(backend, tp.sum_partials(grad).wait());
  });
  return y;
}

}  // namespace bevatron
