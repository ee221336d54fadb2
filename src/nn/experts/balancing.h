#pragma once

#include <span>
#include <vector>

#include "nn/context.h"
#include "nn/experts/options.h"

// The host's part in balancing. It always sees a whole microbatch, so no layout changes a result.
// Choices and weights are [tokens, chosen], and logits [tokens, experts].

namespace bevatron {

/// Each token's best experts once exp(logits) has been scaled towards even row and column sums.
std::vector<int32_t> sinkhorn_choices(std::span<const float> logits, const Mixture& mixture);

/// Turns the assignments beyond each expert's capacity into kNoExpert.
void drop_beyond_capacity(std::span<int32_t> choices, std::span<const float> weights,
                          const Mixture& mixture);

/// The assignments of each expert.
std::vector<double> count_choices(std::span<const int32_t> choices, int64_t experts);

/// A balancing loss of one layer and microbatch, without its coefficient.
struct BalancingLoss {
  SideLoss kind;
  double coefficient;
  std::vector<float> factors;  ///< As in RouterTerms, with a set for each sample.
};

/// The losses that are on. `earlier` has each expert's share of the previous step's choices.
std::vector<BalancingLoss> balancing_losses(const Mixture& mixture,
                                            std::span<const int32_t> plain_choices,
                                            std::span<const int32_t> sample_offsets,
                                            std::span<const float> earlier);

}  // namespace bevatron
