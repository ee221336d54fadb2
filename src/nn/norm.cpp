#include "nn/norm.h"

namespace bevatron {
namespace {

Param& declare(const LayerContext& context, const std::string& name, int64_t width, float initial,
               Norm::Place place, bool decays) {
  const bool sees_a_part =
      place == Norm::Place::inside_region ? context.tp.size() > 1 : context.tp.sequence_parallel();
  return context.params.declare({.segments = {{name, width}},
                                 .init = {.constant = initial},
                                 .partial_gradient = sees_a_part,
                                 .decays_as_vector = decays});
}

}  // namespace

Norm::Norm(const LayerContext& context, const std::string& name, int64_t width,
           const NormOptions& options, Place place, bool decays)
    : backend_(context.backend),
      replays_(!context.keep_cheap_values),
      options_(options),
      gain_(
          declare(context, name + ".weight", width, options.zero_centered ? 0 : 1, place, decays)),
      bias_(options.kind == NormKind::layer
                ? &declare(context, name + ".bias", width, 0, place, decays)
                : nullptr) {}

void Norm::forward(const Tensor& x, const Tensor& out) const {
  backend_.run(Normalize{options_, x, gain_.value(), value_or_absent(bias_), out});
}

NormBackward Norm::backward_op(const Tensor& x, const Tensor& out_grad,
                               const Tensor& x_grad) const {
  return {.options = options_,
          .x = x,
          .gain = gain_.value(),
          .out_grad = out_grad,
          .x_grad = x_grad,
          .gain_grad = gain_.gradient(),
          .bias_grad = gradient_or_absent(bias_)};
}

void Norm::backward(const Tensor& x, const Tensor& out_grad, const Tensor& x_grad) const {
  backend_.run(backward_op(x, out_grad, x_grad));
}

Tensor Norm::apply(const Tensor& x) const {
  Tensor out = backend_.empty_like(x);
  forward(x, out);
  return out;
}

Var Norm::operator()(const Pass& pass, const Var& x) const {
  const bool has_gradients = x.grad.wanted() || !gain_.frozen();
  Var y = has_gradients ? pass.tape->track(apply(x.value)) : Var{apply(x.value)};
  if (replays_) y.replay = [this, input = x.value] { return apply(input); };
  if (!has_gradients) return y;
  pass.tape->record_lender(
      y, [this, input = x.value, x_grad = x.grad, y_grad = y.grad](const ValueUse& use) {
        NormBackward op = backward_op(input, y_grad.take(), backend_.empty_like(input));
        std::tie(op.addend, op.addend_sum) = x_grad.take_with_row_sum();
        if (use) {
          op.out = op.out_grad;
          op.bias = value_or_absent(bias_);
        }
        backend_.run(op);
        x_grad.add(backend_, op.x_grad);
        op.addend = op.x_grad = {};
        if (use) use(op.out);
      });
  return y;
}

}  // namespace bevatron
