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

Var Residual::add(const Var& stream, const Branch& branch) const {
  if (!output_norm_ && multiplier_ == 1) return stream + branch;

  Backend& backend = context_.backend;
  const Pass& pass = branch.pass;
  const Var term = output_norm_ ? (*output_norm_)(pass, branch.alone()) : branch.alone();
  const Dropout dropout =
      dropout_.over(context_, context_.tp.own_tokens(pass.token_keys), pass.training);
  // No backward node reads the term, so the sum takes its place.
  Var y = pass.tape->track(term.value);
  backend.run(DropoutAdd{term.value, {}, stream.value, dropout, y.value, multiplier_});
  pass.tape->record(
      [this, &backend, dropout, term_grad = term.grad, stream_grad = stream.grad, y_grad = y.grad] {
        const Tensor grad = y_grad.take();
        stream_grad.add(backend, grad);
        term_grad.add(backend, dropout_gradient(backend, dropout, grad, multiplier_));
      });
  return y;
}

}  // namespace bevatron
