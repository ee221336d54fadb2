#include "nn/experts/balancing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/router_rows.h"
#include "nn/experts/dispatch.h"

namespace bevatron {
namespace {

/// Moves the `count` heaviest of `queue`, which is in order of position, to its front. Tokens with
/// the same text before them have the same weight but for rounding, which depends on the layout. So
/// weights that close to the last one kept count as ties.
void put_heaviest_first(std::vector<int32_t>& queue, size_t count, std::span<const float> weights) {
  constexpr float kRounding = 1e-5F;
  const auto weight = [&](int32_t i) { return std::isnan(weights[i]) ? 0 : weights[i]; };
  std::vector<int32_t> ranked = queue;
  const auto last = ranked.begin() + static_cast<int64_t>(count) - 1;
  std::ranges::nth_element(ranked, last, std::greater(), weight);
  const float border = weight(*last);
  std::ranges::stable_sort(queue, std::greater(), [&](int32_t i) {
    return std::abs(weight(i) - border) <= kRounding * border ? border : weight(i);
  });
}

/// Megatron's iteration for the factors of the columns.
std::vector<double> sinkhorn_factors(std::span<const float> logits, int64_t experts) {
  constexpr double kTolerance = 1e-4;
  constexpr double kFloor = 1e-8;
  constexpr int kMostRounds = 10'000;
  std::vector<double> costs(logits.size());
  std::ranges::transform(logits, costs.begin(), [](double z) { return std::exp(z); });
  const auto columns = static_cast<double>(experts);
  const double tokens = static_cast<double>(logits.size()) / columns;
  std::vector<double> factors(experts, 1);
  double change = 1;
  for (int round = 0; round < kMostRounds && change > kTolerance; ++round) {
    std::vector<double> sums(experts, kFloor);
    for (auto row = costs.begin(); row != costs.end(); row += experts) {
      const double own =
          1 / (tokens * std::inner_product(factors.begin(), factors.end(), row, kFloor));
      for (int64_t e = 0; e < experts; ++e) sums[e] += own * row[e];
    }
    change = 0;
    for (int64_t e = 0; e < experts; ++e) {
      const double before = std::exchange(factors[e], 1 / (columns * sums[e]));
      change += std::abs(factors[e] - before) / columns;
    }
  }
  return factors;
}

}  // namespace

std::vector<int32_t> sinkhorn_choices(std::span<const float> logits, const Mixture& mixture) {
  const int64_t experts = mixture.experts;
  const int64_t chosen = mixture.router.chosen;
  std::vector<float> shifts;
  for (const double factor : sinkhorn_factors(logits, experts))
    shifts.push_back(static_cast<float>(std::log(factor)));
  std::vector<int32_t> choices(std::ssize(logits) / experts * chosen);
  for (int64_t token = 0; token * chosen < std::ssize(choices); ++token) {
    const auto shifted = [&](int32_t e) { return logits[token * experts + e] + shifts[e]; };
    router_rows::podium(shifted, &choices[token * chosen], chosen).offer(0, experts);
  }
  return choices;
}

void drop_beyond_capacity(std::span<int32_t> choices, std::span<const float> weights,
                          const Mixture& mixture) {
  const double even = static_cast<double>(choices.size()) / static_cast<double>(mixture.experts);
  const double capacity = std::ceil(even * mixture.balancing.capacity);
  std::vector<std::vector<int32_t>> queues(mixture.experts);
  for (int32_t i = 0; i < std::ssize(choices); ++i) queues[choices[i]].push_back(i);
  for (std::vector<int32_t>& queue : queues) {
    if (static_cast<double>(queue.size()) <= capacity) continue;
    if (mixture.balancing.drop_policy == DropPolicy::probs) {
      put_heaviest_first(queue, static_cast<size_t>(capacity), weights);
    }
    for (const int32_t i : std::span(queue).subspan(static_cast<size_t>(capacity)))
      choices[i] = kNoExpert;
  }
}

std::vector<double> count_choices(std::span<const int32_t> choices, int64_t experts) {
  std::vector<double> counts(experts);
  for (const int32_t expert : choices) {
    if (expert != kNoExpert) ++counts[expert];
  }
  return counts;
}

std::vector<BalancingLoss> balancing_losses(const Mixture& mixture,
                                            std::span<const int32_t> plain_choices,
                                            std::span<const int32_t> sample_offsets,
                                            std::span<const float> earlier) {
  const int64_t experts = mixture.experts;
  const int64_t chosen = mixture.router.chosen;
  const int64_t samples = std::ssize(sample_offsets) - 1;
  const double tokens = sample_offsets.back();
  std::vector<BalancingLoss> losses;
  const auto add = [&](SideLoss kind, double coefficient, const auto& fill_row) {
    if (coefficient == 0 || samples == 0) return;
    std::vector<float> factors(samples * (experts + 1));
    for (int64_t s = 0; s < samples; ++s) fill_row(s, &factors[s * (experts + 1)]);
    losses.push_back({kind, coefficient, std::move(factors)});
  };
  // Each balancing loss is E times the sum over experts of (share of choices) x (mean probability).
  const auto weigh = [&](const auto& loads, double divisor, float* row) {
    const double all = std::accumulate(loads.begin(), loads.end(), 0.0);
    for (int64_t e = 0; e < experts; ++e) {
      row[e] = static_cast<float>(static_cast<double>(experts) * loads[e] / all / divisor);
    }
  };
  const Balancing& balancing = mixture.balancing;
  const std::vector<double> counts = count_choices(plain_choices, experts);
  add(side_microbatch, balancing.microbatch_loss,
      [&](int64_t, float* row) { weigh(counts, tokens, row); });
  add(side_sequence, balancing.sequence_loss, [&](int64_t s, float* row) {
    const int64_t length = sample_offsets[s + 1] - sample_offsets[s];
    const auto own = plain_choices.subspan(sample_offsets[s] * chosen, length * chosen);
    weigh(count_choices(own, experts), static_cast<double>(length * samples), row);
  });
  add(side_global, balancing.global_loss,
      [&](int64_t, float* row) { weigh(earlier, tokens, row); });
  add(side_z, balancing.z_loss,
      [&](int64_t, float* row) { row[experts] = static_cast<float>(1 / tokens); });
  return losses;
}

}  // namespace bevatron
