#pragma once

#include <cstdint>

namespace bevatron {

enum class OptimizerSharding {
  none,
  state,      ///< Each data-parallel rank keeps a part of the Adam state and master weights.
  gradients,  ///< And only that part of the gradients (ZeRO stage 2).
};

struct OptimizerConfig {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double clip_norm = 1;  ///< 0 turns clipping off.
  OptimizerSharding sharding = OptimizerSharding::none;
  int64_t bucket_elements = int64_t{1} << 22;  ///< Gradients are reduced in buckets of this size.
};

}  // namespace bevatron
