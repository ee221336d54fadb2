#include "nn/residual.h"

namespace bevatron {

Residual::Residual(const LayerContext& context, const std::string& name,
                   const ResidualConfig& config)
    : context_(context),
      multiplier_(static_cast<float>(config.multiplier)),
      dropout_(name + "_output_norm", config.dropout) {
  if (config.input_norm) {
    input_norm_.emplace(context, name + "_norm", config.width, *config.input_norm);
  }
  if (config.output_norm) {
    output_norm_.emplace(context, name + "_output_norm", config.width, *config.output_norm);
  }
}

Var Residual::input(const Pass& pass, const Var& stream) const {
  if (!input_norm_) return stream;
  // The norm reads the gradient that passes by the branch, whose rows sum to that of its last bias.
  stream.grad.promise_row_sum();
  return (*input_norm_)(pass, stream);
}

Var Residual::add(const Var& stream, const Branch& branch) const {
  if (!output_norm_ && multiplier_ == 1) return stream + branch;
  const Pass& pass = branch.pass;
  const Var term = output_norm_ ? (*output_norm_)(pass, branch.alone()) : branch.alone();
  return add_term(context_, pass, stream, term, dropout_, multiplier_);
}

Var add_term(const LayerContext& context, const Pass& pass, const Var& stream, const Var& term,
             const DropoutSite& site, float multiplier) {
  Backend& backend = context.backend;
  const Dropout dropout = site.over(context, context.tp.own_tokens(pass.token_keys), pass.training);
  Var y = pass.tape->track(term.value);
  backend.run(DropoutAdd{term.value, {}, stream.value, dropout, y.value, multiplier});
  pass.tape->record([&backend, dropout, multiplier, term_grad = term.grad,
                     stream_grad = stream.grad, y_grad = y.grad] {
    const Tensor grad = y_grad.take();
    stream_grad.add(backend, grad);
    term_grad.add(backend, dropout_gradient(backend, dropout, grad, multiplier));
  });
  return y;
}

}  // namespace bevatron
