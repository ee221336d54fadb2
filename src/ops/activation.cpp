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

/// A gate and its factor within their limits. A gradient passes at a bound, but not beyond.
struct Limited {
  Limited(const GateLimits& limits, double given_gate, double given_up) {
    const double bound = limits.clamp > 0 ? limits.clamp : kInfinity;
    gate = std::min(given_gate, bound);
    up = std::clamp(given_up, -bound, bound) + limits.offset;
    gate_is_free = given_gate <= bound;
    up_is_free = std::abs(given_up) <= bound;
  }

  double gate, up;
  bool gate_is_free, up_is_free;
};

void check_limits_and_scales(Trial& t) {
  for (const Shape shape : kRowShapes) {
    for (const auto& [kind, limits] : {std::pair{Activation::quick_geglu, GateLimits{2, 1}},
                                       std::pair{Activation::swiglu, GateLimits{}},
                                       std::pair{Activation::gelu_tanh, GateLimits{}}}) {
      const Shape input{shape.rows, shape.cols * (is_gated(kind) ? 2 : 1)};
      const auto per_row = [&] { return t.dense(DType::f32, {shape.rows}, -2, 2); };
      const Activate op{kind, t.matrix(input, 5), t.matrix(shape), {}, limits, per_row()};
      t.run(op);
      t.run(ActivateBackward{kind,
                             op.x,
                             t.matrix(shape),
                             t.matrix(input),
                             {},
                             {},
                             limits,
                             op.row_scales,
                             per_row(),
                             t.matrix(shape)});
    }
  }
}

void check_activation(Trial& t) {
  for (const auto& [plain, with_gate] : kActivationForms) {
    for (const Shape shape : kRowShapes) {
      for (const Activation kind : {plain, with_gate}) {
        const Shape input{shape.rows, shape.cols * (is_gated(kind) ? 2 : 1)};
        const Tensor x = t.matrix(input, shape.cols == 64 ? 120 : 5);
        t.run(Activate{kind, x, t.matrix(shape)});
        t.run(ActivateBackward{kind, x, t.matrix(shape), t.matrix(input)});
        if (shape.rows > 100 && plain != Activation::silu) continue;
        ActivateBackward in_place{kind, t.matrix(input, 5), t.matrix(shape)};
        in_place.x_grad = in_place.x;
        in_place.out = in_place.out_grad;
        in_place.x_grad_sum = {t.dense(DType::f32, {input.cols}, -1, 1), shape.rows != 3};
        t.run(in_place);
      }
    }
    const Shape shape{9, 40};
    const Activate op{plain, t.matrix(shape, 5), t.matrix(shape), t.matrix(shape)};
    t.run(op);
    t.run(ActivateBackward{plain, op.x, t.matrix(shape), t.matrix(shape), op.factor,
                           t.matrix(shape)});
  }
  check_limits_and_scales(t);
}

Tensor half_of(const Tensor& gate_and_up, int half) {
  return gate_and_up.slice_cols(half * gate_and_up.cols() / 2, gate_and_up.cols() / 2);
}

}  // namespace

Activate Activate::without_gated_kind() const {
  if (!is_gated(kind)) return *this;
  return {ungated(kind), half_of(x, 0), out, half_of(x, 1), limits, row_scales};
}

ActivateBackward ActivateBackward::without_gated_kind() const {
  if (!is_gated(kind)) return *this;
  ActivateBackward plain = *this;
  plain.kind = ungated(kind);
  plain.x = half_of(x, 0);
  plain.factor = half_of(x, 1);
  plain.x_grad = half_of(x_grad, 0);
  plain.factor_grad = half_of(x_grad, 1);
  if (x_grad_sum.sum) {
    const int64_t width = out_grad.cols();
    plain.x_grad_sum.sum = x_grad_sum.sum.slice_rows(0, width);
    plain.factor_grad_sum = {x_grad_sum.sum.slice_rows(width, width), x_grad_sum.accumulate};
  }
  return plain;
}

void Activate::reference() const {
  if (is_gated(kind)) return without_gated_kind().reference();
  define(out, [&](int64_t r, int64_t c) {
    const Limited in(limits, element(x, r, c), element_or(1, factor, r, c));
    return activate(kind, in.gate) * in.up * element_or(1, row_scales, r);
  });
}

void ActivateBackward::reference() const {
  if (is_gated(kind)) return without_gated_kind().reference();
  const Tensor to_x = Tensor::on_host(DType::f64, x.shape());
  const Tensor to_factor = Tensor::on_host(DType::f64, x.shape());
  for (int64_t r = 0; r < x.rows(); ++r) {
    double scale_grad = 0;
    for (int64_t c = 0; c < x.cols(); ++c) {
      const Limited in(limits, element(x, r, c), element_or(1, factor, r, c));
      const double value = activate(kind, in.gate);
      const double grad = element(out_grad, r, c) * element_or(1, row_scales, r);
      scale_grad += element(out_grad, r, c) * value * in.up;
      set_element(to_x, r, c, in.gate_is_free ? grad * slope(kind, in.gate) * in.up : 0);
      set_element(to_factor, r, c, in.up_is_free ? grad * value : 0);
    }
    if (row_scales) set_element(row_scales_grad, r, 0, scale_grad);
  }
  if (out) Activate{kind, x, out, factor, limits, row_scales}.reference();
  copy_on_host(to_x, x_grad);
  if (factor) copy_on_host(to_factor, factor_grad);
  SumRows{to_x, x_grad_sum}.reference();
  SumRows{to_factor, factor_grad_sum}.reference();
}

Check Activate::check() { return {"activation", check_activation}; }

}  // namespace bevatron
