#include "ops/routing.h"

#include <numeric>
#include <vector>

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

using PerExpert = std::vector<double>;

PerExpert row_of(const Tensor& tensor, int64_t row) {
  PerExpert values(tensor.cols());
  for (int64_t e = 0; e < tensor.cols(); ++e) values[e] = element(tensor, row, e);
  return values;
}

double log_sum_of(const PerExpert& logits) {
  const double top = std::ranges::max(logits);
  return top + std::log(sum_over(std::ssize(logits),
                                 [&](int64_t e) { return std::exp(logits[e] - top); }));
}

PerExpert scores_of(RouterScore kind, PerExpert values) {
  const double log_sum = log_sum_of(values);
  for (double& z : values) {
    switch (kind) {
      case RouterScore::softmax: z = std::exp(z - log_sum); break;
      case RouterScore::sigmoid: z = 1 / (1 + std::exp(-z)); break;
      case RouterScore::sqrt_softplus: z = std::sqrt(std::log1p(std::exp(z))); break;
    }
  }
  return values;
}

std::vector<int32_t> best_first(const PerExpert& values) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int32_t e) { return values[e]; });
  return order;
}

void exclude_worse_groups(const RouterOptions& options, PerExpert& ranked) {
  const int64_t size = std::ssize(ranked) / options.groups;
  PerExpert sums;
  for (int64_t group = 0; group < options.groups; ++group) {
    PerExpert members(ranked.begin() + group * size, ranked.begin() + (group + 1) * size);
    std::ranges::sort(members, std::greater());
    sums.push_back(sum_over(options.group_summands, [&](int64_t i) { return members[i]; }));
  }
  const std::vector<int32_t> order = best_first(sums);
  for (int64_t place = options.chosen_groups; place < options.groups; ++place) {
    std::fill_n(ranked.begin() + order[place] * size, size, -kInfinity);
  }
}

double weight_of(const Route& op, const PerExpert& scores, int64_t token, int64_t place) {
  const int32_t* choices = op.choices.data<int32_t>(token);
  const double sum = sum_over(op.options.chosen, [&](int64_t i) { return scores[choices[i]]; });
  return op.options.scale * scores[choices[place]] /
         (op.options.normalizes ? sum + kRouterEpsilon : 1);
}

double term_of(const RouterTerms& terms, int64_t token, const PerExpert& scores, double log_sum) {
  const int64_t set = terms.sets ? index_at(terms.sets, token) : -1;
  if (set < 0) return 0;
  const int64_t experts = std::ssize(scores);
  const double weighted =
      sum_over(experts, [&](int64_t e) { return element(terms.factors, set, e) * scores[e]; });
  return weighted / (std::reduce(scores.begin(), scores.end()) + kRouterEpsilon) +
         element(terms.factors, set, experts) * log_sum * log_sum;
}

void check_router(Trial& t, const RouterOptions& options, Shape shape, bool biased, double range) {
  const auto floats = [&](Shape size, double most = 1) {
    return t.dense(DType::f32, size, -most, most);
  };
  const Shape picks{shape.rows, options.chosen};
  const Route op{options,
                 floats(shape, range),
                 biased ? floats({shape.cols}, 0.2) : Tensor(),
                 floats(shape),
                 floats({shape.rows}),
                 t.dense(DType::i32, picks, 0, 1),
                 floats(picks),
                 biased ? t.dense(DType::i32, picks, 0, 1) : Tensor()};
  t.run(op);
  const RouterTerms terms{t.dense(DType::i32, {shape.rows}, -2, 3),
                          t.dense(DType::f32, {3, shape.cols + 1}, 0, 0.2)};
  t.run(RouterLoss{op.scores, op.log_sums, terms, t.dense(DType::f64, {1}, 0, 1)});
  t.run(RouteBackward{op, floats(picks), biased ? RouterTerms() : terms, floats(shape)});
  if (biased) t.run(RouteBackward{op, floats(picks), terms, floats(shape)});
}

void check_routing(Trial& t) {
  using enum RouterScore;
  for (const RouterScore score : {softmax, sigmoid, sqrt_softplus}) {
    check_router(t, {1, score, false}, {5, 3}, false, 4);
    check_router(t, {2, score}, {0, 4}, false, 4);
    check_router(t, {3, score}, {4, 7}, false, 0);  // All tie.
    check_router(t, {8, score, true, 2.5}, {37, 70}, false, 4);
    check_router(t, {4, score, score != softmax, 1, 6, 2, 2}, {21, 24}, true, 4);
    check_router(t, {3, score, true, 1, 4, 3, 1}, {9, 8}, false, 4);
  }
  for (const Shape shape : kRowShapes) {
    t.run(Jitter{t.matrix(shape), t.dropout(0.3, shape.rows), t.matrix(shape)});
  }
}

}  // namespace

void Route::reference() const {
  for (int64_t token = 0; token < logits.rows(); ++token) {
    const PerExpert own_logits = row_of(logits, token);
    const PerExpert own_scores = scores_of(options.score, own_logits);
    define(scores.slice_rows(token, 1), [&](int64_t, int64_t e) { return own_scores[e]; });
    set_element(log_sums, token, 0, log_sum_of(own_logits));

    PerExpert ranked = options.ranks_logits() ? own_logits : own_scores;
    const auto choose = [&](const Tensor& out) {
      std::copy_n(best_first(ranked).begin(), options.chosen, out.data<int32_t>(token));
    };
    if (plain_choices) choose(plain_choices);
    for (int64_t e = 0; e < logits.cols(); ++e) ranked[e] += element_or(0, bias, e);
    exclude_worse_groups(options, ranked);
    choose(choices);
    define(weights.slice_rows(token, 1),
           [&](int64_t, int64_t i) { return weight_of(*this, own_scores, token, i); });
  }
}

void RouterLoss::reference() const {
  add_to(total, 0, 0, sum_over(scores.rows(), [&](int64_t token) {
           return term_of(terms, token, row_of(scores, token), element(log_sums, token));
         }));
}

void RouteBackward::reference() const {
  constexpr double kStep = 1e-6;
  define(logits_grad, [&](int64_t token, int64_t expert) {
    const auto objective = [&](double shift) {
      PerExpert logits = row_of(forward.logits, token);
      logits[expert] += shift;
      const PerExpert scores = scores_of(forward.options.score, logits);
      return term_of(terms, token, scores, log_sum_of(logits)) +
             sum_over(forward.options.chosen, [&](int64_t i) {
               return element(weights_grad, token, i) * weight_of(forward, scores, token, i);
             });
    };
    return (objective(kStep) - objective(-kStep)) / (2 * kStep);
  });
}

void Jitter::reference() const {
  define(out, [&](int64_t r, int64_t c) {
    return element(x, r, c) * (1 + noise.rate * (2 * random_unit(token_stream(noise, r), c) - 1));
  });
}

Check Route::check() { return {"router", check_routing}; }

}  // namespace bevatron
