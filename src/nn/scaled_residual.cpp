#include "nn/scaled_residual.h"

namespace bevatron {

ScaledResidual::ScaledResidual(const LayerContext& context, const std::string& name, int64_t width)
    : backend_(context.backend),
      gain_(context.params.declare({.segments = {{name + ".weight", width}},
                                    .init = {.constant = 1},
                                    .partial_gradient = context.tp.sequence_parallel()})) {}

Var ScaledResidual::operator()(const Pass& pass, const Var& x, const Var& residual) const {
  Var y = pass.tape->track(backend_.empty_like(x.value));
  backend_.run(
      ChannelScale{.x = x.value, .gain = gain_.value(), .addend = residual.value, .out = y.value});
  pass.tape->record(
      [this, input = x.value, x_grad = x.grad, residual_grad = residual.grad, y_grad = y.grad] {
        const Tensor out_grad = y_grad.take();
        const Tensor grad = backend_.empty_like(input);
        backend_.run(ChannelScaleBackward{.x = input,
                                          .gain = gain_.value(),
                                          .out_grad = out_grad,
                                          .x_grad = grad,
                                          .gain_grad = gain_.gradient()});
        x_grad.add(backend_, grad);
        residual_grad.add(backend_, out_grad);
      });
  return y;
}

}  // namespace bevatron
