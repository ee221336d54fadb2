#include "ops/activation.h"

#include <cmath>
#include <numbers>

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

/// For a gated kind, the function of the gate.
double activate(Activation kind, double x) {
  switch (ungated(kind)) {
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::gelu_erf: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::squared_relu: return x < 0 ? 0 : x * x;
    case Activation::quick_gelu: return x / (1 + std::exp(-1.702 * x));
    case Activation::relu: return x < 0 ? 0 : x;
    case Activation::sigmoid: return 1 / (1 + std::exp(-x));
    default: return x / (1 + std::exp(-x));
  }
}

double slope(Activation kind, double x) {
  if (ungated(kind) == Activation::relu) return x > 0 ? 1 : 0;
  constexpr double kStep = 1e-6;
  return (activate(kind, x + kStep) - activate(kind, x - kStep)) / (2 * kStep);
}

void check_activation(Trial& t) {
  for (const auto& [plain, with_gate] : kActivationForms) {
    for (const Shape shape : kRowShapes) {
      for (const Activation kind : {plain, with_gate}) {
        const Shape input{shape.rows, shape.cols * (is_gated(kind) ? 2 : 1)};
        const Tensor x = t.matrix(input, shape.cols == 64 ? 120 : 5);
        t.run(Activate{kind, x, t.matrix(shape)});
        t.run(ActivateBackward{kind, x, t.matrix(shape), t.matrix(input)});
      }
    }
    const Shape shape{9, 40};
    const Activate op{plain, t.matrix(shape, 5), t.matrix(shape), t.matrix(shape)};
    t.run(op);
    t.run(ActivateBackward{plain, op.x, t.matrix(shape), t.matrix(shape), op.factor,
                           t.matrix(shape)});
  }
}

Tensor half_of(const Tensor& gate_and_up, int half) {
  return gate_and_up.slice_cols(half * gate_and_up.cols() / 2, gate_and_up.cols() / 2);
}

}  // namespace

Activate Activate::without_gated_kind() const {
  if (!is_gated(kind)) return *this;
  return {ungated(kind), half_of(x, 0), out, half_of(x, 1)};
}

ActivateBackward ActivateBackward::without_gated_kind() const {
  if (!is_gated(kind)) return *this;
  return {ungated(kind),      half_of(x, 0), out_grad,
          half_of(x_grad, 0), half_of(x, 1), half_of(x_grad, 1)};
}

void Activate::reference() const {
  define(out, [&](int64_t r, int64_t c) {
    const double up = is_gated(kind) ? element(x, r, out.cols() + c) : element_or(1, factor, r, c);
    return activate(kind, element(x, r, c)) * up;
  });
}

void ActivateBackward::reference() const {
  const int64_t width = out_grad.cols();
  define(x_grad, [&](int64_t r, int64_t c) {
    const double grad = element(out_grad, r, c % width);
    if (c >= width) return grad * activate(kind, element(x, r, c - width));
    const double up = is_gated(kind) ? element(x, r, width + c) : element_or(1, factor, r, c);
    return grad * slope(kind, element(x, r, c)) * up;
  });
  if (!factor) return;
  define(factor_grad, [&](int64_t r, int64_t c) {
    return element(out_grad, r, c) * activate(kind, element(x, r, c));
  });
}

Check Activate::check() { return {"activation", check_activation}; }

}  // namespace bevatron
