#pragma once

#include <cstdint>
#include <utility>

// The choices that a model's configuration hands down to single ops.

namespace bevatron {

enum class NormKind { layer, rms };

struct NormOptions {
  NormKind kind = NormKind::layer;
  double epsilon = 1e-5;
  bool zero_centered = false;  ///< The gain is stored minus one (layernorm-1p).

  bool operator==(const NormOptions&) const = default;
};

/// A gated activation reads [gate, up] side by side and gives f(gate) up, so its input is twice as
/// wide as its output. quick_gelu is CLIP's x sigmoid(1.702 x).
enum class Activation {
  gelu_tanh,
  gelu_erf,
  squared_relu,
  swiglu,
  quick_gelu,
  silu,
  relu,
  sigmoid,
  geglu_tanh,
  geglu_erf,
  squared_reglu,
  quick_geglu,
  reglu,
  glu,
};

/// Each function, and its gated form.
inline constexpr std::pair<Activation, Activation> kActivationForms[] = {
    {Activation::gelu_tanh, Activation::geglu_tanh},
    {Activation::gelu_erf, Activation::geglu_erf},
    {Activation::squared_relu, Activation::squared_reglu},
    {Activation::quick_gelu, Activation::quick_geglu},
    {Activation::silu, Activation::swiglu},
    {Activation::relu, Activation::reglu},
    {Activation::sigmoid, Activation::glu}};

constexpr Activation gated(Activation activation) {
  for (const auto& [plain, with_gate] : kActivationForms) {
    if (activation == plain) return with_gate;
  }
  return activation;
}

constexpr Activation ungated(Activation activation) {
  for (const auto& [plain, with_gate] : kActivationForms) {
    if (activation == with_gate) return plain;
  }
  return activation;
}

constexpr bool is_gated(Activation activation) { return activation != ungated(activation); }

/// They turn a gated activation into f(min(gate, clamp)) (clamp(up, -clamp, clamp) + offset).
struct GateLimits {
  double clamp = 0;  ///< 0 is none.
  double offset = 0;

  explicit operator bool() const { return clamp > 0 || offset != 0; }
  bool operator==(const GateLimits&) const = default;
};

enum class RouterScore { softmax, sigmoid, sqrt_softplus };

/// How a token's logits choose its experts, and weigh them.
struct RouterOptions {
  int64_t chosen = 2;
  RouterScore score = RouterScore::softmax;
  bool normalizes = true;  ///< The chosen experts' scores are divided by their sum.
  double scale = 1;        ///< It multiplies the weights last.
  /// The experts form equal groups, and only those of the best `chosen_groups` can be chosen. A
  /// group is as good as the sum of its best `group_summands`.
  int64_t groups = 1;
  int64_t chosen_groups = 1;
  int64_t group_summands = 1;

  /// Logits and scores put experts in the same order, but not always groups.
  constexpr bool ranks_logits() const { return score == RouterScore::softmax && normalizes; }
  bool operator==(const RouterOptions&) const = default;
};

/// The output layer's product x stands for the logit soft_cap tanh(scale x / soft_cap).
struct LogitOptions {
  double scale = 1;
  double soft_cap = 0;  ///< With 0, the logit is scale x.

  bool changes_logits() const { return scale != 1 || soft_cap > 0; }
  bool operator==(const LogitOptions&) const = default;
};

}  // namespace bevatron
