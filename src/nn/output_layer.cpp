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

/// The same rows of any per-token tensor.
struct TokenRows {
  int64_t first;
  int64_t count;

  Tensor operator()(const Tensor& tensor) const { return tensor.slice_rows(first, count); }
};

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

Tensor OutputLayer::all_logits(const Tensor& x, int64_t vocab_size) const {
  Tensor own = logits(x, DType::f32);
  if (context_.tp.size() == 1) return own;
  Tensor all = context_.backend.zeros(DType::f32, {x.rows(), vocab_size});
  if (own.cols() > 0)
    context_.backend.run(Copy{own, all.slice_cols(weight_.first_row(), own.cols())});
  context_.tp.group().all_reduce(all, Reduction::sum, "the logits").wait();
  return all;
}

LogitShard OutputLayer::shard_of(const Tensor& input, const Tensor& labels) const {
  return {products(input, input.dtype()), labels, weight_.first_row(), options_};
}

Tensor OutputLayer::statistics(const LogitShard& shard) const {
  const Tensor stats = context_.backend.empty(DType::f32, {shard.logits.rows(), stat_count});
  context_.backend.run(SoftmaxStats{shard, stats});
  return context_.tp.gather_blocks(stats).wait();
}

// Every chunk passes over the whole weight and its gradient, so chunks are few and equal.
int64_t OutputLayer::chunk_tokens(int64_t tokens) const {
  const int64_t limit = chunk_logits_ * (context_.backend.async() != nullptr ? kGpuChunkFactor : 1);
  return ceil_div(tokens, ceil_div(tokens * weight_.reserved_rows(), limit));
}

Tensor OutputLayer::scored_rows(const Tensor& x, const LossTarget& target) const {
  return select_rows(context_.backend, context_.tp.gather_tokens(x).wait(), target.scored);
}

void OutputLayer::pass_back(const Tensor& logit_grad, const Tensor& input,
                            const Tensor& input_grad) const {
  context_.backend.run(Matmul{logit_grad, weight_.value(), input_grad});
  if (weight_.frozen() || !trains_weight_) return;
  const GradientSink sink = weight_.gradient();
  context_.backend.run(Matmul{.a = logit_grad,
                              .b = input,
                              .out = sink.sum,
                              .transpose_a = true,
                              .addend = sink.accumulate ? sink.sum : Tensor()});
}

void OutputLayer::add_gradient(const Var& x, const Tensor& input_grad,
                               const LossTarget& target) const {
  if (!input_grad) return;
  Backend& backend = context_.backend;
  x.grad.add(backend,
             context_.tp.sum_partials(select_rows(backend, input_grad, target.places)).wait());
}

void OutputLayer::add_loss(const Pass& pass, const Var& x, const LossTarget& target) const {
  Backend& backend = context_.backend;
  const bool gradient = pass.tape->recording();
  const Tensor input = scored_rows(x.value, target);
  const Tensor input_grad = gradient ? backend.empty_like(input) : Tensor();
  const int64_t step = chunk_tokens(input.rows());
  for (int64_t first = 0; first < input.rows(); first += step) {
    const TokenRows rows{first, std::min(step, input.rows() - first)};
    const LogitShard shard = shard_of(rows(input), rows(target.labels));
    backend.run(CrossEntropy{shard, context_.tp.size() > 1 ? statistics(shard) : Tensor(),
                             rows(target.mask), target.total, gradient, target.gradient_scale});
    if (gradient) pass_back(shard.logits, rows(input), rows(input_grad));
  }
  add_gradient(x, input_grad, target);
}

void OutputLayer::add_weighed_loss(const Pass& pass, const Var& x, const LossTarget& target,
                                   std::span<const int64_t> run_ends, const Weigh& weigh) const {
  Backend& backend = context_.backend;
  const Tensor input = scored_rows(x.value, target);
  const Tensor input_grad = pass.tape->recording() ? backend.empty_like(input) : Tensor();
  const Tensor losses = backend.zeros(DType::f64, {input.rows()});
  const Tensor unused_total = backend.zeros(DType::f64, {1});
  const Tensor ones = backend.empty(DType::f32, {input.rows()});
  backend.run(Fill{ones, 1});

  const auto work_on = [&](const Runs& runs) {
    std::vector<std::pair<TokenRows, Tensor>> chunks;  // With their statistics.
    LogitShard shard;
    const int64_t step = chunk_tokens(runs.tokens);
    for (int64_t done = 0; done < runs.tokens; done += step) {
      const TokenRows rows{runs.first_token + done, std::min(step, runs.tokens - done)};
      shard = {};  // Only one chunk of logits exists at a time.
      shard = shard_of(rows(input), rows(target.labels));
      chunks.emplace_back(rows, statistics(shard));
      backend.run(CrossEntropy{shard, chunks.back().second, rows(ones), unused_total, false, 1,
                               rows(losses)});
    }
    const Tensor mask = weigh(runs, losses);
    for (; input_grad && !chunks.empty(); chunks.pop_back(), shard = {}) {
      const auto& [rows, stats] = chunks.back();
      if (!shard.logits) shard = shard_of(rows(input), rows(target.labels));
      backend.run(CrossEntropy{shard, stats,
                               mask.slice_rows(rows.first - runs.first_token, rows.count),
                               unused_total, true, target.gradient_scale});
      pass_back(shard.logits, rows(input), rows(input_grad));
    }
  };
  Runs runs;
  for (const int64_t end : run_ends) {
    if (runs.tokens > 0 && !fits_chunk(end - runs.first_token)) {
      work_on(runs);
      runs = {.first = runs.first + runs.count, .first_token = runs.first_token + runs.tokens};
    }
    runs.count += 1;
    runs.tokens = end - runs.first_token;
  }
  work_on(runs);
  add_gradient(x, input_grad, target);
}

void OutputLayer::add_divergence(const Pass& pass, const Var& x, const Lesson& lesson,
                                 const DistillationRule& rule, const LossTarget& target,
                                 const Tensor& divergence) const {
  Backend& backend = context_.backend;
  const bool gradient = pass.tape->recording();
  const bool learns_labels = gradient && rule.label_share > 0;
  const Tensor input = scored_rows(x.value, target);
  const Tensor teacher_input = lesson.output->scored_rows(lesson.states, target);
  const Tensor input_grad = gradient ? backend.empty_like(input) : Tensor();
  const auto softened = [&](LogitShard shard) {
    shard.options = {shard.options.scale / rule.temperature,
                     shard.options.soft_cap / rule.temperature};
    return SoftmaxShard{shard.logits, shard.options, statistics(shard)};
  };
  const auto scale_of = [&](double share) {
    return static_cast<float>(target.gradient_scale * share);
  };
  const int64_t step = chunk_tokens(input.rows());
  for (int64_t first = 0; first < input.rows(); first += step) {
    const TokenRows rows{first, std::min(step, input.rows() - first)};
    const LogitShard shard = shard_of(rows(input), rows(target.labels));
    const Divergence both{softened(shard),
                          softened(lesson.output->shard_of(rows(teacher_input), shard.labels)),
                          rule.beta};
    const Tensor& logit_grad = both.teacher.logits;
    require(logit_grad.shape() == shard.logits.shape(), "a teacher has its student's ids");
    const Tensor sums = backend.empty(DType::f32, {rows.count, divergence_sum_count});
    backend.run(DivergenceSums{both, sums});
    backend.run(DivergenceLoss{both, context_.tp.gather_blocks(sums).wait(), rows(target.mask),
                               divergence, gradient, scale_of(1 - rule.label_share)});
    backend.run(CrossEntropy{shard, rule.temperature == 1 ? both.student.stats : statistics(shard),
                             rows(target.mask), target.total, learns_labels,
                             scale_of(rule.label_share)});
    if (learns_labels)
      backend.run(DropoutAdd{.x = logit_grad, .residual = shard.logits, .out = logit_grad});
    if (gradient) pass_back(logit_grad, rows(input), rows(input_grad));
  }
  add_gradient(x, input_grad, target);
}

}  // namespace bevatron
