#include "nn/mlp.h"

namespace bevatron {
namespace {

std::vector<Segment> up_outputs(const MlpConfig& config) {
  if (is_gated(config.activation)) return {{"gate", config.width}, {"up", config.width}};
  return {{"up", config.width}};
}

}  // namespace

Mlp::Mlp(const LayerContext& context, const std::string& prefix, const MlpConfig& config)
    : backend_(context.backend),
      replays_(!context.keep_cheap_values),
      activation_(config.activation),
      up_(context, {prefix, up_outputs(config), config.inputs > 0 ? config.inputs : config.hidden,
                    config.bias, config.init_std}),
      down_(context,
            {prefix, {{"down", config.hidden}}, config.width, config.bias, config.output_init_std},
            config.dropout) {}

Var Mlp::activate(const Pass& pass, const Var& x) const {
  const Saved apply = [this, input = x.value] {
    const int64_t width = input.cols() / (is_gated(activation_) ? 2 : 1);
    Tensor out = backend_.empty(input.dtype(), {input.rows(), width});
    backend_.run(Activate{activation_, input, out});
    return out;
  };
  Var y = pass.tape->track(apply());
  if (replays_) y.replay = apply;
  pass.tape->record([this, input = x.value, x_grad = x.grad, y_grad = y.grad] {
    const Tensor grad = backend_.empty_like(input);
    backend_.run(ActivateBackward{activation_, input, y_grad.take(), grad});
    x_grad.add(backend_, grad);
  });
  return y;
}

}  // namespace bevatron
