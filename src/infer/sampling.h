#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "infer/request.h"

namespace bevatron {

/// How often a sequence has generated each id.
using IdCounts = std::unordered_map<int32_t, int32_t>;

bool all_finite(std::span<const float> logits);

/// Picks and scores ids by finite logits. It only keeps room to work in.
class Sampler {
 public:
  /// `unit` is a uniform number in (0, 1).
  int32_t pick(std::span<const float> logits, const Sampling& sampling, double unit,
               const IdCounts& generated = {});
  ScoredToken score(std::span<const float> logits, int32_t id, int64_t alternatives);

 private:
  std::span<const float> adjusted(std::span<const float> logits, const Sampling& sampling,
                                  const IdCounts& generated);
  /// Sets the weights to exp((logit - max) / temperature), and returns their sum.
  double weigh(std::span<const float> logits, float max, double temperature);
  /// The likeliest ids in order: `count` of them, or fewer once their weights add up to `mass`.
  std::vector<int32_t> likeliest(std::span<const float> logits, int64_t count, double mass) const;

  std::vector<float> adjusted_;
  std::vector<float> weights_;
  std::vector<double> block_sums_;  ///< Of the weights.
};

}  // namespace bevatron
