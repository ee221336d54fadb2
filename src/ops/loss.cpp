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

void check_cross_entropy(Trial& t) {
  constexpr int64_t kTokens = 37;
  for (const bool gradient : {false, true}) {
    const Tensor labels = t.dense(DType::i32, {kTokens}, 0, 1310);
    const Tensor stats = t.dense(DType::f32, {3 * kTokens, stat_count}, 0, 1);
    const LogitShard shards[] = {{t.matrix({kTokens, 1301}, 20), labels, 0},
                                 {t.matrix({kTokens, 9}, 20), labels, 1301},
                                 {t.matrix({kTokens, 0}), labels, 1310}};
    for (int s = 0; s < 3; ++s) {
      t.run(SoftmaxStats{shards[s], stats.slice_rows(s * kTokens, kTokens)});
    }
    const Tensor mask = t.dense(DType::f32, {kTokens}, 0, 1);
    t.run(Fill{mask.slice_rows(3, 5), 0});
    for (const LogitShard& shard : shards) {
      t.run(CrossEntropy{shard, stats, mask, t.list(DType::f64, {2}), gradient, 40,
                         gradient ? Tensor() : t.dense(DType::f64, {kTokens}, 0, 1)});
    }
  }
}

}  // namespace

void SoftmaxStats::reference() const {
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

OpCost CrossEntropy::cost() const {
  const Tensor& touched = gradient ? shard.logits : stats;
  return pass_over("loss, gradient", touched, touched);
}

void CrossEntropy::reference() const {
  const Tensor& logits = shard.logits;
  const int64_t tokens = logits.rows();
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
      const double probability = std::exp(element(logits, token, c) - log_sum);
      return weight * gradient_scale * (probability - (is_label(shard, token, c) ? 1 : 0));
    });
  }
}

Check SoftmaxStats::check() { return {"cross entropy", check_cross_entropy}; }

}  // namespace bevatron
