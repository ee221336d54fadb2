#include "nn/head_norm.h"

namespace bevatron {

HeadNorm::HeadNorm(const LayerContext& context, const std::string& prefix, int64_t head_size,
                   const NormOptions& options)
    : backend_(context.backend),
      head_size_(head_size),
      norms_{Norm(context, prefix + "query_norm", head_size, options, Norm::Place::inside_region),
             Norm(context, prefix + "key_norm", head_size, options, Norm::Place::inside_region)} {}

Var HeadNorm::operator()(const Pass& pass, const Var& qkv, int64_t query_width,
                         int64_t key_width) const {
  const auto part_of = [=](const Tensor& fused, size_t part) {
    return part == 0 ? fused.slice_cols(0, query_width) : fused.slice_cols(query_width, key_width);
  };
  // A copy with a row for each head of each token.
  const auto by_head = [this, part_of](const Tensor& fused, size_t part) {
    const Tensor copy = backend_.empty_like(part_of(fused, part));
    backend_.run(Copy{part_of(fused, part), copy});
    return copy.reshape({copy.count() / head_size_, head_size_});
  };
  const auto put_back = [this, part_of](const Tensor& heads, const Tensor& fused, size_t part) {
    backend_.run(Copy{heads.reshape(part_of(fused, part).shape()), part_of(fused, part)});
  };

  // The gradient is changed in place too: attention made it for this slot alone.
  Var x = qkv;
  for (const size_t part : {0, 1}) {
    const Var heads = pass.tape->track(by_head(x.value, part));
    pass.tape->record([=, this, x_grad = x.grad, heads_grad = heads.grad] {
      const Tensor grad = x_grad.take();
      put_back(heads_grad.take(), grad, part);
      x_grad.add(backend_, grad);
    });
    const Var normed = norms_[part](pass, heads);
    put_back(normed.value, x.value, part);
    const Var y = pass.tape->track(x.value);
    pass.tape->record([=, this, x_grad = x.grad, normed_grad = normed.grad, y_grad = y.grad] {
      const Tensor grad = y_grad.take();
      normed_grad.add(backend_, by_head(grad, part));
      x_grad.add(backend_, grad);
    });
    x = y;
  }
  return x;
}

}  // namespace bevatron
