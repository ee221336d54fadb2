#include "autograd/tape.h"

namespace bevatron {

void GradSlot::add(Backend& backend, const Tensor& grad, const GradientSink& row_sum) const {
  if (wanted() && state_->promised && !state_->sum) {
    *state_ = {grad, row_sum, true};
    return;
  }
  if (row_sum.sum) backend.run(SumRows{grad, row_sum});
  if (!wanted()) return;
  if (!state_->sum) {
    state_->sum = grad;
    return;
  }
  // The taker will not see the first term by itself.
  if (state_->row_sum.sum) backend.run(SumRows{state_->sum, std::exchange(state_->row_sum, {})});
  const Tensor sum = backend.empty_like(grad);
  backend.run(DropoutAdd{.x = grad, .residual = state_->sum, .out = sum});
  state_->sum = sum;
}

Tensor GradSlot::take() const {
  const auto [sum, row_sum] = take_with_row_sum();
  require(!row_sum.sum, "a promised sum of rows is dropped");
  return sum;
}

std::pair<Tensor, GradientSink> GradSlot::take_with_row_sum() const {
  const State taken = state_ ? std::exchange(*state_, {}) : State();
  return {taken.sum, taken.row_sum};
}

void Tape::record_lender(const Var& y, std::function<void(const ValueUse&)> node) {
  if (!recording_) return;
  const auto use = std::make_shared<ValueUse>();
  record([use, work = std::move(node)] { work(*use); });
  lender_ = {y.grad, use};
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
