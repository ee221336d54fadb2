#include "autograd/tape.h"

namespace bevatron {

void GradSlot::add(Backend& backend, const Tensor& grad) const {
  if (!wanted()) return;
  if (!*sum_) {
    *sum_ = grad;
    return;
  }
  const Tensor sum = backend.empty_like(grad);
  backend.run(DropoutAdd{.x = grad, .residual = *sum_, .out = sum});
  *sum_ = sum;
}

void Tape::backward() {
  for (; !nodes_.empty(); nodes_.pop_back()) nodes_.back()();
}

Var recompute(Tape& tape, Backend& backend, const Var& x, Saved saved_input,
              std::function<Var(Tape&, const Var&)> body) {
  Tape silent(false);
  Var y = tape.track(body(silent, {x.value}).value);
  tape.record([&backend, x_grad = x.grad, y_grad = y.grad, saved_input = std::move(saved_input),
               body = std::move(body)] {
    Tape again(true);
    body(again, {saved_input(), x_grad}).grad.add(backend, y_grad.take());
    again.backward();
  });
  return y;
}

}  // namespace bevatron
