#pragma once

#include "ops/op.h"
#include "ops/options.h"

// A router's work on each token's logits. All tensors but Jitter's are fp32 or int32.

namespace bevatron {

/// Keeps sums of scores from 0.
inline constexpr float kRouterEpsilon = 1e-20F;

/// Chooses each token's experts, best first. The lower number wins a tie, and NaN ranks last.
struct Route {
  RouterOptions options;
  Tensor logits;         ///< [tokens, experts]
  Tensor bias;           ///< Optional [experts]: it is added to what is ranked.
  Tensor scores;         ///< The results start here. [tokens, experts]
  Tensor log_sums;       ///< [tokens]: the log of the sum of exp(logits).
  Tensor choices;        ///< int32 [tokens, chosen]
  Tensor weights;        ///< [tokens, chosen]
  Tensor plain_choices;  ///< Optional: the choices without the bias and the groups.

  auto operands() {
    return std::tie(logits, bias, scores, log_sums, choices, weights, plain_choices);
  }
  OpCost cost() const { return pass_over("router", logits, scores, choices, weights); }
  void reference() const;
  static Check check();
};

/// The form of every balancing loss. With p a token's scores over their sum, and f its set's row of
/// `factors`, the token adds the sum of f[e] p[e], and f[experts] times the square of its log sum.
struct RouterTerms {
  Tensor sets;     ///< int32 [tokens], where -1 adds nothing.
  Tensor factors;  ///< [sets, experts + 1]

  auto operands() { return std::tie(sets, factors); }
};

struct RouterLoss {
  Tensor scores;
  Tensor log_sums;
  RouterTerms terms;
  Tensor total;  ///< fp64 [1], which it adds to.

  auto operands() { return std::tie(scores, log_sums, terms, total); }
  OpCost cost() const { return pass_over("router, loss", scores); }
  void reference() const;
};

/// The gradient of the weights, and of the optional `terms`. The choices need not be Route's own.
struct RouteBackward {
  Route forward;
  Tensor weights_grad;
  RouterTerms terms;
  Tensor logits_grad;

  auto operands() { return std::tie(forward, weights_grad, terms, logits_grad); }
  OpCost cost() const { return pass_over("router, backward", logits_grad, forward.scores); }
  void reference() const;
};

/// Multiplies each element by a uniform number within 1 +- noise.rate, which is drawn as dropout
/// draws. It is its own backward pass.
struct Jitter {
  Tensor x;
  Dropout noise;
  Tensor out;

  auto operands() { return std::tie(x, noise, out); }
  OpCost cost() const { return pass_over("jitter", x, out); }
  void reference() const;
};

}  // namespace bevatron
