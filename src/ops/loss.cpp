#include "ops/loss.h"

#include <cmath>

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

bool is_label(const LogitShard& shard, int64_t token, int64_t col) {
  return shard.first_id + col == index_at(shard.labels, token);
}

double adjusted(const LogitOptions& options, double x) {
  return soft_capped(options.scale * x, options.soft_cap);
}

void check_adjust_logits(Trial& t) {
  for (const Shape shape : kRowShapes) {
    for (const LogitOptions options : {LogitOptions{0.125, 0}, {1, 3}, {1.5, 30}, {1, 1e6}}) {
      t.run(AdjustLogits{options, t.matrix(shape, 200)});
    }
  }
}

void check_cross_entropy(Trial& t) {
  constexpr int64_t kTokens = 37;
  const std::pair<bool, LogitOptions> cases[] = {
      {false, {}}, {true, {}}, {false, {1, 5}}, {true, {0.3, 0}}, {true, {1.5, 30}}};
  for (const auto& [gradient, options] : cases) {
    const Tensor labels = t.dense(DType::i32, {kTokens}, 0, 1310);
    const Tensor stats = t.dense(DType::f32, {3 * kTokens, stat_count}, 0, 1);
    const LogitShard shards[] = {{t.matrix({kTokens, 1301}, 20), labels, 0, options},
                                 {t.matrix({kTokens, 9}, 20), labels, 1301, options},
                                 {t.matrix({kTokens, 0}), labels, 1310, options}};
    for (int s = 0; s < 3; ++s) {
      t.run(SoftmaxStats{shards[s], stats.slice_rows(s * kTokens, kTokens)});
    }
    const Tensor mask = t.dense(DType::f32, {kTokens}, 0, 1);
    t.run(Fill{mask.slice_rows(3, 5), 0});
    for (const LogitShard& shard : shards) {
      t.run(CrossEntropy{shard, stats, mask, t.list(DType::f64, {2}), gradient, 40,
                         gradient ? Tensor() : t.dense(DType::f64, {kTokens}, 0, 1)});
    }
    for (const int64_t ids : {1, 64, 333}) {
      const LogitShard whole{t.matrix({kTokens, ids}, 20),
                             t.dense(DType::i32, {kTokens}, 0, static_cast<double>(ids)), 0,
                             options};
      t.run(CrossEntropy{whole,
                         {},
                         mask,
                         t.list(DType::f64, {2}),
                         gradient,
                         40,
                         t.dense(DType::f64, {kTokens}, 0, 1)});
    }
  }
}

}  // namespace

void AdjustLogits::reference() const {
  define(logits, [&](int64_t r, int64_t c) { return adjusted(options, element(logits, r, c)); });
}

void SoftmaxStats::reference() const {
  const int64_t ids = shard.logits.cols();
  for (int64_t token = 0; token < stats.rows(); ++token) {
    const auto logit = [&](int64_t c) {
      return adjusted(shard.options, element(shard.logits, token, c));
    };
    const double max = max_over(ids, logit);
    set_element(stats, token, stat_max, max);
    set_element(stats, token, stat_exp_sum,
                sum_over(ids, [&](int64_t c) { return std::exp(logit(c) - max); }));
    set_element(stats, token, stat_label_logit,
                sum_over(ids, [&](int64_t c) { return is_label(shard, token, c) ? logit(c) : 0; }));
  }
}

OpCost CrossEntropy::cost() const {
  if (!stats) return pass_over("loss", shard.logits, gradient ? shard.logits : Tensor());
  const Tensor& touched = gradient ? shard.logits : stats;
  return pass_over("loss, gradient", touched, touched);
}

void CrossEntropy::reference() const {
  const Tensor& logits = shard.logits;
  const int64_t tokens = logits.rows();
  if (!stats) {
    CrossEntropy informed = *this;
    informed.stats = Tensor::on_host(DType::f64, {tokens, stat_count});
    SoftmaxStats{shard, informed.stats}.reference();
    return informed.reference();
  }
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t shards = stats.rows() / tokens;
    const auto stat = [&](int64_t owner, int which) {
      return element(stats, owner * tokens + token, which);
    };
    const double max = max_over(shards, [&](int64_t s) { return stat(s, stat_max); });
    const double log_sum = max + std::log(sum_over(shards, [&](int64_t s) {
                             return stat(s, stat_exp_sum) * std::exp(stat(s, stat_max) - max);
                           }));
    const double label = sum_over(shards, [&](int64_t s) { return stat(s, stat_label_logit); });
    const double weight = element(mask, token);
    const double term = weight != 0 ? weight * (log_sum - label) : 0;
    add_to(total, 0, 0, term);
    if (losses) set_element(losses, token, 0, term);
    if (!gradient) continue;
    define(logits.slice_rows(token, 1), [&](int64_t, int64_t c) {
      const LogitOptions& options = shard.options;
      const double x = element(logits, token, c);
      const double probability = std::exp(adjusted(options, x) - log_sum);
      const double slope = options.scale * soft_cap_slope(options.scale * x, options.soft_cap);
      return weight * gradient_scale * slope * (probability - (is_label(shard, token, c) ? 1 : 0));
    });
  }
}

Check AdjustLogits::check() { return {"adjusted logits", check_adjust_logits}; }

Check SoftmaxStats::check() { return {"cross entropy", check_cross_entropy}; }

}  // namespace bevatron
