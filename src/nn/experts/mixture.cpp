#include "nn/experts/mixture.h"

#include "nn/recomputed_branch.h"
#include "nn/residual.h"

namespace bevatron {
namespace {

/// Each row of x times its one of the fp32 `scales`.
Var scale_rows(Backend& backend, const Pass& pass, const Var& x, const Var& scales) {
  const auto apply = [&backend, factors = scales.value](const Tensor& rows) {
    Tensor out = backend.empty_like(rows);
    backend.run(MixRows{rows, {}, factors, out});
    return out;
  };
  Var y = pass.tape->track(apply(x.value));
  pass.tape->record([&backend, apply, saved_x = x.save(), x_grad = x.grad,
                     scales_grad = scales.grad, y_grad = y.grad] {
    const Tensor grad = y_grad.take();
    const Tensor dots = backend.empty(DType::f32, {grad.rows()});
    backend.run(DotRows{grad, saved_x(), {}, dots});
    scales_grad.add(backend, dots);
    x_grad.add(backend, apply(grad));
  });
  return y;
}

}  // namespace

MlpConfig MixtureConfig::expert() const {
  MlpConfig config = dense;
  config.width = mixture.width;
  return config;
}

MlpConfig MixtureConfig::shared() const {
  MlpConfig config = dense;
  config.width = mixture.shared_width;
  config.bias = false;
  config.dropout = 0;
  return config;
}

MixtureOfExperts::MixtureOfExperts(const LayerContext& context, const std::string& prefix,
                                   const MixtureConfig& config)
    : context_(context),
      weighs_input_(config.mixture.weighs_input),
      recompute_shared_(config.recompute_shared),
      dropout_(prefix + "down", config.dense.dropout),
      router_(context, prefix, config.mixture, config.number, config.dense.hidden,
              config.dense.init_std),
      experts_(context, prefix + "experts.", config.mixture.experts, config.expert()) {
  require(context.tp.size() == 1 || context.tp.sequence_parallel(),
          "experts need sequence parallelism");
  if (config.mixture.shared_width > 0)
    shared_.emplace(context, prefix + "shared.", config.shared());
  if (config.mixture.shared_gate) {
    shared_gate_.emplace(
        context,
        LinearSpec{prefix, {{"shared_gate", 1}}, config.dense.hidden, false, config.dense.init_std},
        /*wide=*/true);
  }
}

Branch MixtureOfExperts::operator()(const Pass& pass, const Var& x) const {
  return {pass, [this, &pass, sum = with_shared(pass, x, routed(pass, x))](const Var& stream) {
            return add_term(context_, pass, stream, sum, dropout_);
          }};
}

Var MixtureOfExperts::routed(const Pass& pass, Var x) const {
  Backend& backend = context_.backend;
  auto [weights, rows] = router_(pass, x);
  if (weighs_input_) {
    x = scale_rows(backend, pass, x, weights);
    weights = {backend.empty_like(weights.value)};
    backend.run(Fill{weights.value, 1});
  }
  if (context_.experts.grid.size() == 1) return experts_(pass, x, weights, rows);

  const ExpertExchange exchange(context_, rows);
  const Var arrived = exchange.send(pass, rows.take(pass, x));
  const Var arrived_weights = exchange.send(pass, rows.take_weights(pass, weights));
  const Var results = experts_(pass, arrived, arrived_weights, exchange.arrivals());
  return rows.sum(pass, exchange.give_back(pass, results));
}

Branch MixtureOfExperts::shared(const Pass& pass, const Var& x) const {
  if (!shared_gate_) return shared_.value()(pass, x);
  const Var output = shared_.value()(pass, x).alone();
  const Var gates = activate(context_, pass, Activation::sigmoid, (*shared_gate_)(pass, x));
  return {pass, [this, &pass, gated = scale_rows(context_.backend, pass, output, gates)](
                    const Var& sum) { return add_term(context_, pass, sum, gated); }};
}

Var MixtureOfExperts::with_shared(const Pass& pass, const Var& x, const Var& sum) const {
  if (!shared_) return sum;
  if (!recompute_shared_) return sum + shared(pass, x);
  return sum + recomputed_branch(context_.backend, pass, x,
                                 [this](const Pass& run, const Var& h) { return shared(run, h); });
}

}  // namespace bevatron
