#include "ops/optimizer.h"

#include "ops/reference.h"
#include "ops/trial.h"

namespace bevatron {

using namespace reference;

namespace {

void check_optimizer(Trial& t) {
  for (const int64_t count : {0, 1, 23, 40'001}) {
    const auto values = [&](double low) { return t.dense(DType::f32, {count}, low, 1); };
    const Tensor grad = values(-1);
    t.run(Fill{grad.slice_rows(0, count / 3), 0});
    t.run(SumSquares{grad, t.list(DType::f64, {1})});
    t.run(CountZeros{grad, t.list(DType::f64, {1})});
    const auto narrow = [&] { return t.dtype == DType::f32 ? Tensor() : t.vector(count); };
    const StepGuard guard{.grad_scale = 0.5};
    t.run(AdamStep{
        values(-1), grad, values(-1), values(0.01), narrow(), guard, 0.1, 0.2, 0.9, 0.95, 1e-2, 3,
        count > 20'000 ? ElementRuns{{{0, 8}, {72, 16'392}, {40'000, count}}, 3} : ElementRuns()});
    t.run(LinearUpdate{values(-1), 0.9, grad, values(-1), 0.1, narrow(), guard});
    t.run(LinearUpdate{.target = values(-1), .other = grad, .other_factor = -0.3, .guard = guard});
    t.run(LinearUpdate{
        .target = values(-1), .other = grad, .other_factor = 0.2, .sign_of_other = true});
    t.run(
        LinearUpdate{.target = grad, .keep = 0.5, .grad = grad, .guard = guard, .grad_factor = 3});
  }
}

}  // namespace

void SumSquares::reference() const {
  for (const double value : x.values<float>()) add_to(total, 0, 0, value * value);
}

void CountZeros::reference() const {
  for (const float value : x.values<float>()) add_to(total, 0, 0, value == 0 ? 1 : 0);
}

void AdamStep::reference() const {
  const double scale = guard.scale_on_host();
  if (std::isnan(scale)) return;
  for (int64_t i = 0; i < master.rows(); ++i) {
    const double g = element(grad, i) * scale;
    const double m = beta1 * element(mean, i) + (1 - beta1) * g;
    const double v = beta2 * element(variance, i) + (1 - beta2) * g * g;
    const double direction =
        m / (1 - std::pow(beta1, step)) / (std::sqrt(v / (1 - std::pow(beta2, step))) + epsilon);
    set_element(mean, i, 0, m);
    set_element(variance, i, 0, v);
    const double decay = undecayed.contains(i) ? 0 : weight_decay;
    add_to(master, i, 0, -lr * (direction + decay * element(master, i)));
  }
  if (narrow) copy_on_host(master, narrow);
}

void LinearUpdate::reference() const {
  const double scale = guard.scale_on_host();
  if (std::isnan(scale)) return;
  define(target, [&](int64_t i, int64_t) {
    double term = element_or(0, other, i);
    if (sign_of_other && term != 0) term = std::copysign(1, term);
    return keep * element(target, i) + grad_factor * scale * element_or(0, grad, i) +
           other_factor * term;
  });
  if (narrow) copy_on_host(target, narrow);
}

Check SumSquares::check() { return {"optimizer", check_optimizer}; }

}  // namespace bevatron
