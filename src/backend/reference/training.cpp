// The reference ops of the loss, the optimizer and 8-bit scaling.

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/reference/elements.h"
#include "backend/reference/reference_backend.h"
#include "backend/step_guard.h"

namespace bevatron {

using namespace reference;

namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <class Term>
double max_over(int64_t count, const Term& term) {
  double max = -kInfinity;
  for (int64_t i = 0; i < count; ++i) max = std::max(max, term(i));
  return max;
}

bool is_label(const LogitShard& shard, int64_t token, int64_t col) {
  return shard.first_id + col == index_at(shard.labels, token);
}

}  // namespace

void ReferenceBackend::softmax_stats(const LogitShard& shard, const Tensor& stats) {
  const int64_t ids = shard.logits.cols();
  for (int64_t token = 0; token < stats.rows(); ++token) {
    const auto logit = [&](int64_t c) { return element(shard.logits, token, c); };
    const double max = max_over(ids, logit);
    set_element(stats, token, stat_max, max);
    set_element(stats, token, stat_exp_sum,
                sum_over(ids, [&](int64_t c) { return std::exp(logit(c) - max); }));
    set_element(stats, token, stat_label_logit,
                sum_over(ids, [&](int64_t c) { return is_label(shard, token, c) ? logit(c) : 0; }));
  }
}

void ReferenceBackend::cross_entropy(const CrossEntropy& op) {
  const Tensor& logits = op.shard.logits;
  const int64_t tokens = logits.rows();
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t shards = op.stats.rows() / tokens;
    const auto stat = [&](int64_t shard, int which) {
      return element(op.stats, shard * tokens + token, which);
    };
    const double max = max_over(shards, [&](int64_t s) { return stat(s, stat_max); });
    const double log_sum = max + std::log(sum_over(shards, [&](int64_t s) {
                             return stat(s, stat_exp_sum) * std::exp(stat(s, stat_max) - max);
                           }));
    const double label = sum_over(shards, [&](int64_t s) { return stat(s, stat_label_logit); });
    const double mask = element(op.mask, token);
    if (mask != 0) add_to(op.total, 0, 0, mask * (log_sum - label));
    if (!op.gradient) continue;
    define(logits.slice_rows(token, 1), [&](int64_t, int64_t c) {
      const double probability = std::exp(element(logits, token, c) - log_sum);
      return mask * op.gradient_scale * (probability - (is_label(op.shard, token, c) ? 1 : 0));
    });
  }
}

void ReferenceBackend::sum_squares(const Tensor& x, const Tensor& total) {
  for (const double value : x.values<float>()) add_to(total, 0, 0, value * value);
}

void ReferenceBackend::count_zeros(const Tensor& x, const Tensor& total) {
  for (const float value : x.values<float>()) add_to(total, 0, 0, value == 0 ? 1 : 0);
}

void ReferenceBackend::adamw(const AdamStep& op) {
  const double grad_scale = guarded_grad_scale(op);
  if (std::isnan(grad_scale)) return;
  for (int64_t i = 0; i < op.master.rows(); ++i) {
    const double grad = element(op.grad, i) * grad_scale;
    const double mean = op.beta1 * element(op.mean, i) + (1 - op.beta1) * grad;
    const double variance = op.beta2 * element(op.variance, i) + (1 - op.beta2) * grad * grad;
    const double step = mean / (1 - std::pow(op.beta1, op.step)) /
                        (std::sqrt(variance / (1 - std::pow(op.beta2, op.step))) + op.epsilon);
    set_element(op.mean, i, 0, mean);
    set_element(op.variance, i, 0, variance);
    add_to(op.master, i, 0, -op.lr * (step + op.weight_decay * element(op.master, i)));
  }
  if (op.narrow) copy(op.master, op.narrow);
}

void ReferenceBackend::quantize(const Tensor& x, const Tensor& scale, const Tensor& out,
                                const Tensor& amax) {
  define(out, [&](int64_t r, int64_t c) {
    const double value = element(x, r, c);
    const double magnitude = std::isnan(value) ? kInfinity : std::abs(value);
    if (amax) set_element(amax, 0, 0, std::max(element(amax, 0), magnitude));
    return value * element(scale, 0);
  });
}

void ReferenceBackend::update_scales(const ScaleUpdate& op) {
  for (int64_t cast = 0; cast < op.history.rows(); ++cast) {
    if (element(op.amax, cast) < 0) continue;
    for (int64_t age = op.history.cols() - 1; age >= 0; --age) {
      set_element(op.history, cast, age,
                  age > 0 ? element(op.history, cast, age - 1) : element(op.amax, cast));
    }
    const double amax = max_over(op.use_largest ? op.history.cols() : 1,
                                 [&](int64_t age) { return element(op.history, cast, age); });
    if (amax > 0 && amax < kInfinity) set_element(op.scales, cast, 0, op.limit / amax);
  }
}

}  // namespace bevatron
