#pragma once

#include <cstdint>
#include "optim/update_rule.h"

namespace bevatron {

enum class OptimizerSharding {
  none,
  state,      ///< Each data-parallel rank keeps a part of the rule's state and master weights.
  gradients,  ///< And only that part of the gradients (ZeRO stage 2).
};

struct OptimizerConfig {
  const UpdateRule* rule = &update_rules().front();
  std::vector<double> settings{0.9, 0.999, 1e-8};  ///< The values of the rule's flags.
  double clip_norm = 1;                            ///< 0 turns clipping off.
  OptimizerSharding sharding = OptimizerSharding::none;
  int64_t bucket_elements = int64_t{1} << 22;  ///< Gradients are reduced in buckets of this size.
};

}  // namespace bevatron
