#pragma once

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

/// The output layer's product x stands for the logit soft_cap tanh(scale x / soft_cap).
struct LogitOptions {
  double scale = 1;
  double soft_cap = 0;  ///< With 0, the logit is scale x.

  bool changes_logits() const { return scale != 1 || soft_cap > 0; }
  bool operator==(const LogitOptions&) const = default;
};

}  // namespace bevatron
