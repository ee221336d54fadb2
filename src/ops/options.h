#pragma once

// The choices that a model's configuration hands down to single ops.

namespace bevatron {

enum class NormKind { layer, rms };

struct NormOptions {
  NormKind kind = NormKind::layer;
  double epsilon = 1e-5;
  bool zero_centered = false;  ///< The gain is stored minus one (layernorm-1p).

  bool operator==(const NormOptions&) const = default;
};

/// swiglu reads [gate, up] side by side, so its input is twice as wide as its output. quick_gelu is
/// CLIP's x sigmoid(1.702 x).
enum class Activation { gelu_tanh, gelu_erf, squared_relu, swiglu, quick_gelu };

constexpr bool is_gated(Activation activation) { return activation == Activation::swiglu; }

}  // namespace bevatron
