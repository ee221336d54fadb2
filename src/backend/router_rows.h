#pragma once

#include <cmath>

#include "ops/routing.h"

#ifdef __CUDACC__
#define BEVATRON_ROUTER_FUNCTION __host__ __device__ inline
#else
#define BEVATRON_ROUTER_FUNCTION inline
#endif

// A router's work on one token, for the CPU and a GPU's thread alike. It keeps no local arrays,
// which a GPU would spill.

namespace bevatron::router_rows {

/// A contiguous tensor's rows. An absent tensor has null ones.
template <class T>
struct Rows {
  Rows(const Tensor& tensor)  // NOLINT(google-explicit-constructor): ops list many tensors.
      : first(tensor ? tensor.values<T>().data() : nullptr), width(tensor ? tensor.cols() : 0) {}

  BEVATRON_ROUTER_FUNCTION T* operator[](int64_t row) const { return first + row * width; }

  T* first;
  int64_t width;
};

/// The best `size` of the candidates offered so far, best first. Earlier ones win ties.
template <class Value>
struct Podium {
  BEVATRON_ROUTER_FUNCTION float ranked(int32_t candidate) const {
    const float own = value(candidate);
    return std::isnan(own) ? -INFINITY : own;
  }

  BEVATRON_ROUTER_FUNCTION void offer(int64_t first, int64_t end) {
    for (auto candidate = static_cast<int32_t>(first); candidate < static_cast<int32_t>(end);
         ++candidate) {
      if (filled == size && !(value(candidate) > worst)) continue;
      const float own = ranked(candidate);
      int32_t place = filled < size ? filled++ : size - 1;
      for (; place > 0 && own > ranked(places[place - 1]); --place)
        places[place] = places[place - 1];
      places[place] = candidate;
      worst = ranked(places[filled - 1]);
    }
  }

  Value value;
  int32_t* places;
  int32_t size;
  int32_t filled = 0;
  float worst = 0;
};

template <class Value>
BEVATRON_ROUTER_FUNCTION Podium<Value> podium(Value value, int32_t* places, int64_t size) {
  return {value, places, static_cast<int32_t>(size)};
}

BEVATRON_ROUTER_FUNCTION float sqrt_softplus(float z) {
  return sqrtf(z > 20 ? z : log1pf(expf(z)));
}

/// Route once the scores are there.
struct Choice {
  /// The scratch is fp32 [tokens, groups] and int32 [tokens, scratch_places()].
  Choice(const Route& op, const Tensor& group_scratch, const Tensor& place_scratch)
      : options(op.options),
        group_size(op.logits.cols() / op.options.groups),
        ranked(op.options.ranks_logits() ? op.logits : op.scores),
        bias(op.bias),
        scores(op.scores),
        choices(op.choices),
        weights(op.weights),
        plain_choices(op.plain_choices),
        group_sums(group_scratch),
        spare_places(place_scratch) {}

  static int64_t scratch_places(const RouterOptions& router) {
    return std::max(router.chosen_groups, router.group_summands);
  }

  BEVATRON_ROUTER_FUNCTION void make(int64_t token) const {
    const float* own = ranked[token];
    const float* shift = bias[0];
    if (plain_choices.first != nullptr) {
      podium([own](int32_t e) { return own[e]; }, plain_choices[token], options.chosen)
          .offer(0, ranked.width);
    }
    choose(token,
           [own, shift](int32_t e) { return shift != nullptr ? own[e] + shift[e] : own[e]; });

    const int32_t* chosen = choices[token];
    float sum = kRouterEpsilon;
    for (int64_t i = 0; i < options.chosen; ++i) sum += scores[token][chosen[i]];
    const float factor = static_cast<float>(options.scale) / (options.normalizes ? sum : 1);
    for (int64_t i = 0; i < options.chosen; ++i)
      weights[token][i] = scores[token][chosen[i]] * factor;
  }

  template <class Value>
  BEVATRON_ROUTER_FUNCTION void choose(int64_t token, const Value& value) const {
    auto winners = podium(value, choices[token], options.chosen);
    if (options.groups == 1) return winners.offer(0, ranked.width);

    float* sums = group_sums[token];
    int32_t* best = spare_places[token];
    for (int64_t group = 0; group < options.groups; ++group) {
      podium(value, best, options.group_summands)
          .offer(group * group_size, (group + 1) * group_size);
      sums[group] = 0;
      for (int64_t i = 0; i < options.group_summands; ++i) sums[group] += value(best[i]);
    }
    podium([sums](int32_t group) { return sums[group]; }, best, options.chosen_groups)
        .offer(0, options.groups);
    for (int64_t group = 0; group < options.groups; ++group) {
      for (int64_t i = 0; i < options.chosen_groups; ++i) {
        if (best[i] == group) winners.offer(group * group_size, (group + 1) * group_size);
      }
    }
  }

  RouterOptions options;
  int64_t group_size;
  Rows<float> ranked, bias, scores;
  Rows<int32_t> choices;
  Rows<float> weights;
  Rows<int32_t> plain_choices;
  Rows<float> group_sums;
  Rows<int32_t> spare_places;
};

/// RouterTerms with what they are terms of.
struct Terms {
  Terms(const RouterTerms& terms, const Tensor& all_scores, const Tensor& all_log_sums)
      : sets(terms.sets), factors(terms.factors), scores(all_scores), log_sums(all_log_sums) {}

  /// Null if the token adds nothing.
  BEVATRON_ROUTER_FUNCTION const float* factors_of(int64_t token) const {
    return sets.first != nullptr && *sets[token] >= 0 ? factors[*sets[token]] : nullptr;
  }

  struct Sums {
    float scores = kRouterEpsilon;
    float weighted = 0;
  };
  BEVATRON_ROUTER_FUNCTION Sums sums_of(int64_t token, const float* own_factors) const {
    Sums sums;
    for (int64_t e = 0; e < scores.width; ++e) {
      sums.scores += scores[token][e];
      sums.weighted += scores[token][e] * own_factors[e];
    }
    return sums;
  }

  BEVATRON_ROUTER_FUNCTION double of(int64_t token) const {
    const float* own = factors_of(token);
    if (own == nullptr) return 0;
    const Sums sums = sums_of(token, own);
    return sums.weighted / sums.scores + own[scores.width] * *log_sums[token] * *log_sums[token];
  }

  Rows<int32_t> sets;
  Rows<float> factors, scores, log_sums;
};

struct Gradient {
  explicit Gradient(const RouteBackward& op)
      : options(op.forward.options),
        terms(op.terms, op.forward.scores, op.forward.log_sums),
        logits(op.forward.logits),
        choices(op.forward.choices),
        weights_grad(op.weights_grad),
        logits_grad(op.logits_grad) {}

  BEVATRON_ROUTER_FUNCTION void make(int64_t token) const {
    const int64_t experts = logits.width;
    const float* scores = terms.scores[token];
    const float* factors = terms.factors_of(token);
    float* grad = logits_grad[token];  // It holds that of the scores first.
    if (factors == nullptr) {
      for (int64_t e = 0; e < experts; ++e) grad[e] = 0;
    } else {
      const Terms::Sums sums = terms.sums_of(token, factors);
      const float inverse = 1 / sums.scores;
      for (int64_t e = 0; e < experts; ++e)
        grad[e] = (factors[e] - sums.weighted * inverse) * inverse;
    }
    add_weights_gradient(token, scores, grad);
    through_scores(scores, grad);
    if (factors == nullptr || factors[experts] == 0) return;
    const float log_sum = *terms.log_sums[token];
    for (int64_t e = 0; e < experts; ++e) {
      grad[e] += 2 * factors[experts] * log_sum * expf(logits[token][e] - log_sum);
    }
  }

  BEVATRON_ROUTER_FUNCTION void add_weights_gradient(int64_t token, const float* scores,
                                                     float* grad) const {
    const int32_t* chosen = choices[token];
    const float* given = weights_grad[token];
    float sum = options.normalizes ? kRouterEpsilon : 1;
    float aligned = 0;
    for (int64_t i = 0; options.normalizes && i < options.chosen; ++i) {
      sum += scores[chosen[i]];
      aligned += scores[chosen[i]] * given[i];
    }
    for (int64_t i = 0; i < options.chosen; ++i) {
      grad[chosen[i]] += static_cast<float>(options.scale) * (given[i] - aligned / sum) / sum;
    }
  }

  BEVATRON_ROUTER_FUNCTION void through_scores(const float* scores, float* grad) const {
    const int64_t experts = logits.width;
    if (options.score == RouterScore::softmax) {
      float aligned = 0;
      for (int64_t e = 0; e < experts; ++e) aligned += grad[e] * scores[e];
      for (int64_t e = 0; e < experts; ++e) grad[e] = scores[e] * (grad[e] - aligned);
    } else if (options.score == RouterScore::sigmoid) {
      for (int64_t e = 0; e < experts; ++e) grad[e] *= scores[e] * (1 - scores[e]);
    } else {  // The slope of softplus is 1 - exp(-softplus).
      for (int64_t e = 0; e < experts; ++e) {
        grad[e] *= -expm1f(-scores[e] * scores[e]) / (2 * scores[e] + kRouterEpsilon);
      }
    }
  }

  RouterOptions options;
  Terms terms;
  Rows<float> logits;
  Rows<int32_t> choices;
  Rows<float> weights_grad, logits_grad;
};

/// What Jitter multiplies element `index` of a token by.
BEVATRON_ROUTER_FUNCTION float jitter_factor(RandomKey stream, int64_t index, float rate) {
  const auto bits = static_cast<float>(random_bits(stream, static_cast<uint32_t>(index)));
  return 1 + rate * (bits * 0x1p-31F - 1);
}

}  // namespace bevatron::router_rows
