#pragma once

#include <cstdint>

#include "ops/options.h"

namespace bevatron {

inline constexpr const char* kExpertBiasName = "router.expert_bias";

/// Which assignments an expert keeps when it is full: the heaviest, or the earliest.
enum class DropPolicy { probs, position };

/// What evens out the experts' loads. Generation follows none of it. 0 turns each number off.
struct Balancing {
  double microbatch_loss = 0;  ///< These four are the coefficients of losses.
  double sequence_loss = 0;
  double global_loss = 0;
  double z_loss = 0;
  double bias_rate = 0;  ///< How far a step moves an expert's bias.
  bool sinkhorn = false;
  double capacity = 0;  ///< The most that an expert takes of a microbatch, over an even share.
  DropPolicy drop_policy = DropPolicy::probs;
  double jitter = 0;  ///< The router's input is multiplied by noise within 1 +- this.

  bool operator==(const Balancing&) const = default;
};

/// A mixture of experts, which takes the place of a layer's MLP.
struct Mixture {
  int64_t experts = 0;
  int64_t width = 0;  ///< Of one expert.
  RouterOptions router;
  bool router_bias = false;   ///< A trained bias on the logits.
  bool expert_bias = false;   ///< An untrained one, which counts in the choice but not the weights.
  bool weighs_input = false;  ///< A weight multiplies its expert's input, not the output.
  int64_t shared_width = 0;   ///< Of an MLP without biases that every token also goes through.
  bool shared_gate = false;   ///< Its output is multiplied by sigmoid(gate(x)).
  Balancing balancing;

  bool operator==(const Mixture&) const = default;
};

}  // namespace bevatron
