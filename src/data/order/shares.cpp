#include "data/order/shares.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace bevatron {
namespace {

constexpr double kBlendMargin = 1.005;

double pairwise_sum(std::span<const double> values) {
  constexpr size_t kLanes = 8;
  if (values.size() > 16 * kLanes) {
    const size_t half = values.size() / 2 / kLanes * kLanes;
    return pairwise_sum(values.first(half)) + pairwise_sum(values.subspan(half));
  }
  std::array<double, kLanes> lane{};
  for (; values.size() >= kLanes; values = values.subspan(kLanes)) {
    for (size_t k = 0; k < kLanes; ++k) lane[k] += values[k];
  }
  const double lanes =
      ((lane[0] + lane[1]) + (lane[2] + lane[3])) + ((lane[4] + lane[5]) + (lane[6] + lane[7]));
  return std::accumulate(values.begin(), values.end(), lanes);
}

std::vector<double> divided(std::span<const double> values, double sum) {
  std::vector<double> shares(values.begin(), values.end());
  for (double& share : shares) share /= sum;
  return shares;
}

}  // namespace

std::vector<double> normalized(std::span<const double> values) {
  return divided(values, pairwise_sum(values));
}

std::array<int64_t, 4> split_bounds(const PerPart<double>& split, int64_t sequences,
                                    bool deepspeed_rounding) {
  const std::vector<double> shares = normalized(split);
  const auto share_of_all = [&](double share) {  // Ties go to the even number, as in Python.
    return std::llrint(share * static_cast<double>(sequences));
  };
  std::array<int64_t, 4> bounds{};
  double cumulative = 0;
  for (size_t part = 0; part < shares.size(); ++part) {
    cumulative += shares[part];
    bounds[part + 1] =
        deepspeed_rounding ? bounds[part] + share_of_all(shares[part]) : share_of_all(cumulative);
  }
  const int64_t excess = bounds.back() - sequences;  // Zero unless each share was rounded.
  for (size_t part = 1; part < bounds.size(); ++part) {
    bounds[part] = std::max<int64_t>(bounds[part] - excess, 0);
  }
  return bounds;
}

BlendPlan plan_blend(std::span<const double> weights, int64_t requested, bool deepspeed_rounding) {
  const std::vector<double> shares =
      deepspeed_rounding ? divided(weights, std::accumulate(weights.begin(), weights.end(), 0.0))
                         : normalized(weights);
  BlendPlan plan{.weights = normalized(shares)};  // Megatron does normalise twice.
  for (const double share : shares) {
    const double exact = static_cast<double>(requested) * share;
    const double target = deepspeed_rounding ? exact : std::ceil(exact);
    plan.wanted.push_back(std::max(std::llround(std::ceil(target * kBlendMargin)), 1LL));
    plan.size += deepspeed_rounding ? plan.wanted.back() : std::llround(target);
  }
  return plan;
}

}  // namespace bevatron
