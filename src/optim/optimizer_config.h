#pragma once

#include <algorithm>
#include <cstdint>

#include "optim/stored_values.h"
#include "optim/update_rule.h"
#include "params/param_store.h"

namespace bevatron {

/// What the ranks of Group::shards divide among them. Each includes those before it.
enum class OptimizerSharding {
  none,
  state,      ///< The rule's state and the master weights (ZeRO stage 1).
  gradients,  ///< ZeRO stage 2.
  weights,    ///< ZeRO stage 3, or fully sharded data parallelism.
};

/// How the optimizer keeps its values between steps. It always computes in fp32.
struct StateStorage {
  StateFormat master = StateFormat::fp32;
  std::vector<StateFormat> states;  ///< In the rule's order; those left out are fp32.
  double offloaded = 0;             ///< The share of the elements whose values stay on the host.
};

struct OptimizerConfig {
  const UpdateRule* rule = &update_rules().front();
  std::vector<double> settings{0.9, 0.999, 1e-8};  ///< The values of the rule's flags.
  double clip_norm = 1;                            ///< 0 turns clipping off.
  OptimizerSharding sharding = OptimizerSharding::none;
  int64_t bucket_elements = BucketPolicy().elements;
  /// Under hybrid sharding, the ranks that hold the same shard divide its optimizer state too.
  bool copies_divide_state = false;
  /// Gradients travel to their shards in bf16, and are summed there in fp32. It needs sharding.
  bool narrow_gradients = false;
  StateStorage storage;

  /// Narrow gradients travel to a shard. A matrix's direction is computed once, so only one rank
  /// can hold each element's state.
  void shard_what_must_be() {
    if (narrow_gradients || rule->matrices) sharding = std::max(sharding, OptimizerSharding::state);
  }

  /// Whole gradients that exist only while they travel should be as small as they can.
  BucketPolicy buckets() const {
    return {sharding >= OptimizerSharding::gradients ? 1 : bucket_elements,
            sharding == OptimizerSharding::weights};
  }
};

}  // namespace bevatron
