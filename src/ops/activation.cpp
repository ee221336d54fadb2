#include "ops/activation.h"

#include <cmath>
#include <numbers>

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

/// For swiglu, the function of the gate.
double activate(Activation kind, double x) {
  switch (kind) {
    case Activation::gelu_tanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::gelu_erf: return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::squared_relu: return x < 0 ? 0 : x * x;
    case Activation::quick_gelu: return x / (1 + std::exp(-1.702 * x));
    default: return x / (1 + std::exp(-x));
  }
}

double slope(Activation kind, double x) {
  constexpr double kStep = 1e-6;
  return (activate(kind, x + kStep) - activate(kind, x - kStep)) / (2 * kStep);
}

constexpr Activation kActivations[] = {Activation::gelu_tanh, Activation::gelu_erf,
                                       Activation::squared_relu, Activation::swiglu,
                                       Activation::quick_gelu};

void check_activation(Trial& t) {
  for (const Activation kind : kActivations) {
    for (const Shape shape : kRowShapes) {
      const Shape input{shape.rows, shape.cols * (is_gated(kind) ? 2 : 1)};
      const Tensor x = t.matrix(input, shape.cols == 64 ? 120 : 5);
      t.run(Activate{kind, x, t.matrix(shape)});
      t.run(ActivateBackward{kind, x, t.matrix(shape), t.matrix(input)});
    }
  }
}

}  // namespace

void Activate::reference() const {
  define(out, [&](int64_t r, int64_t c) {
    return activate(kind, element(x, r, c)) * (is_gated(kind) ? element(x, r, out.cols() + c) : 1);
  });
}

void ActivateBackward::reference() const {
  const int64_t width = out_grad.cols();
  define(x_grad, [&](int64_t r, int64_t c) {
    const double grad = element(out_grad, r, c % width);
    if (c >= width) return grad * activate(kind, element(x, r, c - width));
    return grad * slope(kind, element(x, r, c)) * (is_gated(kind) ? element(x, r, width + c) : 1);
  });
}

Check Activate::check() { return {"activation", check_activation}; }

}  // namespace bevatron
