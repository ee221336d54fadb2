#include "nn/mlp.h"

namespace bevatron {

std::vector<Segment> MlpConfig::up_outputs() const {
  if (is_gated(activation)) return {{"gate", width}, {"up", width}};
  return {{"up", width}};
}

Var activate(const LayerContext& context, const Pass& pass, Activation kind, const Var& x,
             const GateLimits& limits, const Var& row_scales, const ColumnParallelLinear* source) {
  Backend& backend = context.backend;
  const Saved apply = [=, &backend, input = x.value, scales = row_scales.value] {
    const int64_t width = input.cols() / (is_gated(kind) ? 2 : 1);
    Tensor out = backend.empty(input.dtype(), {input.rows(), width});
    backend.run(Activate{kind, input, out, {}, limits, scales});
    return out;
  };
  Var y = pass.tape->track(apply());
  if (!context.keep_cheap_values) y.replay = apply;
  pass.tape->record_lender(
      y, [=, &backend, input = x.value, scales = row_scales.value, x_grad = x.grad,
          scales_grad = row_scales.grad, y_grad = y.grad](const ValueUse& use) {
        const Tensor out_grad = y_grad.take();
        const ActivateBackward op{
            .kind = kind,
            .x = input,
            .out_grad = out_grad,
            .x_grad = source != nullptr ? input : backend.empty_like(input),
            .limits = limits,
            .row_scales = scales,
            .row_scales_grad = scales ? backend.empty_like(scales) : Tensor(),
            .out = use ? out_grad : Tensor(),
            .x_grad_sum = source != nullptr ? source->bias_gradient() : GradientSink()};
        backend.run(op);
        x_grad.add(backend, op.x_grad);
        scales_grad.add(backend, op.row_scales_grad);
        if (use) use(op.out);
      });
  return y;
}

Mlp::Mlp(const LayerContext& context, const std::string& prefix, const MlpConfig& config)
    : context_(context),
      config_(config),
      up_(context, {prefix, config.up_outputs(), config.inputs > 0 ? config.inputs : config.hidden,
                    config.bias, config.init_std}),
      down_(context,
            {prefix, {{"down", config.hidden}}, config.width, config.bias, config.output_init_std},
            config.dropout) {}

}  // namespace bevatron
