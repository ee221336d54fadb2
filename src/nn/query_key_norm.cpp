#include "nn/query_key_norm.h"

namespace bevatron {
namespace {

Param* declare_gain(const LayerContext& context, const std::string& name, int64_t heads,
                    int64_t head_size) {
  return &context.params.declare({.segments = {{name, heads * head_size}},
                                  .init = {.constant = 1},
                                  .split = Split::rows,
                                  .unit = head_size});
}

}  // namespace

QueryKeyNorm::QueryKeyNorm(const LayerContext& context, const std::string& prefix, int64_t heads,
                           int64_t head_size, double epsilon)
    : context_(context),
      width_(heads * head_size),
      epsilon_(epsilon),
      gains_{declare_gain(context, prefix + "query_norm.weight", heads, head_size),
             declare_gain(context, prefix + "key_norm.weight", heads, head_size)} {}

Tensor QueryKeyNorm::part_of(const Tensor& qkv, int part) const {
  const int64_t own = gains_[0]->shape().rows;
  return qkv.slice_cols(part * own, own);
}

RowNorm QueryKeyNorm::norm_of(const Tensor& squares, int part) const {
  return {squares.slice_cols(part, 1), width_, epsilon_};
}

Tensor QueryKeyNorm::sum_products(const Tensor& a, const Tensor& b, bool with_gain) const {
  Tensor sums = context_.backend.empty(DType::f32, {a.rows(), 2});
  for (const int part : {0, 1}) {
    context_.backend.run(DotRows{part_of(a, part), part_of(b, part),
                                 with_gain ? gains_[part]->value() : Tensor(),
                                 sums.slice_cols(part, 1)});
  }
  context_.tp.group().all_reduce(sums, Reduction::sum, "the query-key norm's sum").wait();
  return sums;
}

Var QueryKeyNorm::operator()(const Pass& pass, const Var& qkv) const {
  Backend& backend = context_.backend;
  const Tensor squares = sum_products(qkv.value, qkv.value, false);
  // Without a backward pass, nothing needs the input again.
  Var y = pass.tape->track(pass.tape->recording() ? backend.empty_like(qkv.value) : qkv.value);
  for (const int part : {0, 1}) {
    backend.run(ChannelScale{.x = part_of(qkv.value, part),
                             .gain = gains_[part]->value(),
                             .norm = norm_of(squares, part),
                             .out = part_of(y.value, part)});
  }
  if (!pass.tape->recording()) return y;

  backend.run(Copy{part_of(qkv.value, 2), part_of(y.value, 2)});
  pass.tape->record(
      [this, &backend, input = qkv.value, squares, x_grad = qkv.grad, y_grad = y.grad] {
        const Tensor grad = y_grad.take();  // Attention made it for this slot alone.
        const Tensor dots = sum_products(input, grad, true);
        for (const int part : {0, 1}) {
          backend.run(ChannelScaleBackward{.x = part_of(input, part),
                                           .gain = gains_[part]->value(),
                                           .norm = norm_of(squares, part),
                                           .out_grad = part_of(grad, part),
                                           .dots = dots.slice_cols(part, 1),
                                           .x_grad = part_of(grad, part),
                                           .gain_grad = gains_[part]->gradient()});
        }
        x_grad.add(backend, grad);
      });
  return y;
}

}  // namespace bevatron
