#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "data/sources/text_source.h"

// Splits and blends in Megatron's own floating-point steps: one last bit can change the order.

namespace bevatron {

/// Each value over the sum, which is added up in NumPy's order.
std::vector<double> normalized(std::span<const double> values);

/// Part p gets the sequences from bound p up to bound p + 1.
std::array<int64_t, 4> split_bounds(const PerPart<double>& split, int64_t sequences,
                                    bool deepspeed_rounding);

struct BlendPlan {
  std::vector<double> weights;  ///< Normalised.
  std::vector<int64_t> wanted;  ///< Rows to build from each source, with a margin.
  int64_t size = 0;
};
BlendPlan plan_blend(std::span<const double> weights, int64_t requested, bool deepspeed_rounding);

}  // namespace bevatron
