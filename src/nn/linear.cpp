#include "nn/linear.h"

#include "base/numbers.h"

namespace bevatron {
namespace {

std::string name_of(const LinearSpec& spec) { return spec.prefix + spec.outputs.front().name; }

std::vector<Segment> segments_of(const LinearSpec& spec, const char* suffix) {
  std::vector<Segment> segments = spec.outputs;
  for (Segment& segment : segments) segment.name = spec.prefix + segment.name + suffix;
  return segments;
}

Param* declare_bias(const LayerContext& context, const LinearSpec& spec, Split split) {
  if (!spec.bias) return nullptr;
  return &context.params.declare(
      {.segments = segments_of(spec, ".bias"),
       .init = {spec.bias_init_std},
       .split = split,
       .partial_gradient = split == Split::none && context.tp.sequence_parallel(),
       .unit = spec.unit});
}

DividedOperands divided_operands(Split split, bool sequence_parallel) {
  return {.input = split == Split::cols || sequence_parallel,
          .weight = split != Split::none,
          .gradient = split == Split::rows || (split == Split::none && sequence_parallel)};
}

void add_bias_gradient(Backend& backend, Param* bias, const Tensor& grad) {
  if (bias != nullptr && !bias->frozen()) backend.run(SumRows{grad, bias->gradient()});
}

}  // namespace

Projection::Projection(const LayerContext& context, const LinearSpec& spec, Split split, bool exact)
    : context_(context),
      weight_(context.params.declare(
          {.segments = segments_of(spec, ".weight"),
           .cols = spec.inputs,
           .init = {spec.init_std},
           .split = split,
           .partial_gradient = split == Split::none && context.tp.sequence_parallel(),
           .unit = spec.unit,
           .role = spec.role,
           .nf4 = context.holds_nf4() && !exact})),
      fp8_(exact ? nullptr : context.fp8_for(spec.prefix)),
      fp8_product_(fp8_ != nullptr
                       ? fp8_->declare(name_of(spec),
                                       divided_operands(split, context.tp.sequence_parallel()))
                       : -1),
      adapter_(Adapter::declare(context, weight_)) {}

Adapter::Run Projection::begin_adapter(const Pass& pass, int64_t tokens) const {
  if (!adapted()) return {};
  const bool in_region = weight_.spec().split != Split::none;
  return {*adapter_, pass.training,
          in_region ? pass.token_keys : context_.tp.own_tokens(pass.token_keys), tokens};
}

Fp8Pass Projection::scales_for(const Pass& pass, const Tensor& own) const {
  return Fp8Scaling::casts(fp8_) ? fp8_->for_input(fp8_product_, own, pass.fp8) : Fp8Pass();
}

Operand Projection::weight_operand(const Fp8Pass& fp8, Summed summed) const {
  return Fp8Scaling::casts(fp8_) ? fp8_->cast_weight(fp8_product_, weight_.value(), fp8, summed)
                                 : Operand{weight()};
}

Operand Projection::input_operand(const Tensor& x, const Fp8Pass& fp8) const {
  return Fp8Scaling::casts(fp8_) ? fp8_->cast_input(fp8_product_, x, fp8, Summed::along_rows)
                                 : Operand{x};
}

void Projection::multiply(const Operand& input, const Operand& weight, int64_t first_output,
                          const Tensor& out, const Tensor& bias, const Tensor& addend) const {
  context_.backend.run(Matmul{.a = input.values,
                              .b = weight.values.slice_rows(first_output, out.cols()),
                              .out = out,
                              .transpose_b = true,
                              .bias = bias,
                              .addend = addend,
                              .a_scale = input.scale,
                              .b_scale = weight.scale,
                              .role = ProductRole::forward});
}

Tensor Projection::forward(const Tensor& x, const Fp8Pass& fp8, const Tensor& bias,
                           const Tensor& addend, bool wide) const {
  Tensor out = context_.backend.empty(wide ? DType::f32 : x.dtype(), {x.rows(), outputs()});
  const Operand input = input_operand(x, fp8);
  multiply(input, weight_operand(fp8), 0, out, bias, addend);
  return out;
}

Projection::OutputGrad Projection::prepare(const Tensor& grad) const {
  if (fp8_ == nullptr) return {grad, {grad}};
  const bool sums_tokens = fp8_->config().weight_gradient && !frozen() && !adapted();
  return {grad, fp8_->cast_gradient(fp8_product_, grad, sums_tokens)};
}

Tensor Projection::input_gradient(const OutputGrad& grad) const {
  const Operand weight = weight_operand({}, Summed::down_columns);
  Tensor out =
      context_.backend.empty(grad.plain.dtype(), {grad.plain.rows(), weight_.shape().cols});
  context_.backend.run(Matmul{.a = grad.operand.values,
                              .b = weight.transposed_or_values(),
                              .out = out,
                              .transpose_b = static_cast<bool>(weight.transposed),
                              .a_scale = grad.operand.scale,
                              .b_scale = weight.scale,
                              .role = ProductRole::input_gradient});
  return out;
}

void Projection::add_weight_gradient(const OutputGrad& grad, const Tensor& x,
                                     const Fp8Pass& fp8) const {
  Operand out_grad{grad.plain};
  Operand input{x};
  if (fp8_ != nullptr && fp8_->config().weight_gradient) {
    constexpr Summed kOverTokens = Summed::down_columns;
    out_grad = fp8_->config().scales_blocks()
                   ? Operand{fp8_->rounded(Fp8Role::gradient, kOverTokens, grad.plain)}
                   : grad.operand;
    Fp8Pass unmeasured = fp8;
    unmeasured.measure = false;
    input = fp8_->cast_input(fp8_product_, x, unmeasured, kOverTokens);
  }
  const GradientSink sink = weight_.gradient();
  context_.backend.run(Matmul{.a = out_grad.transposed_or_values(),
                              .b = input.transposed_or_values(),
                              .out = sink.sum,
                              .transpose_a = !out_grad.transposed,
                              .transpose_b = static_cast<bool>(input.transposed),
                              .addend = sink.accumulate ? sink.sum : Tensor(),
                              .a_scale = out_grad.scale,
                              .b_scale = input.scale,
                              .role = ProductRole::weight_gradient});
}

ValueUse Projection::weight_gradient_from(const OutputGrad& grad, const Fp8Pass& fp8) const {
  return [this, grad, fp8](const Tensor& x) { add_weight_gradient(grad, x, fp8); };
}

ColumnParallelLinear::ColumnParallelLinear(const LayerContext& context, const LinearSpec& spec)
    : context_(context),
      projection_(context, spec, Split::rows),
      bias_(declare_bias(context, spec, Split::rows)) {}

Tensor ColumnParallelLinear::forward(const Tensor& x, const Fp8Pass& fp8,
                                     const Adapter::Run& adapter) const {
  const TensorParallel& tp = context_.tp;
  const Tensor bias = value_or_absent(bias_);
  if (!tp.overlaps() || !tp.sequence_parallel() || !x.contiguous()) {
    const Tensor all = tp.gather_tokens(x).wait();
    adapter.take(all);
    return projection_.forward(all, fp8, bias);
  }
  Tensor out = context_.backend.empty(x.dtype(), {x.rows() * tp.size(), projection_.outputs()});
  const Operand weight = projection_.weight_operand(fp8);
  tp.for_each_block(x, [&](int rank, const Tensor& block) {
    adapter.take(block, rank * x.rows());
    projection_.multiply(projection_.input_operand(block, fp8), weight, 0,
                         out.slice_rows(rank * x.rows(), x.rows()), bias);
  });
  return out;
}

Var ColumnParallelLinear::operator()(const Pass& pass, const Var& x,
                                     bool finds_bias_gradient) const {
  const int64_t blocks = context_.tp.sequence_parallel() ? context_.tp.size() : 1;
  const Adapter::Run adapter = projection_.begin_adapter(pass, x.value.rows() * blocks);
  const Fp8Pass fp8 = projection_.scales_for(pass, x.value);
  Var y = pass.tape->track(forward(x.value, fp8, adapter));
  adapter.add_to(y.value);
  // Among several ranks, the weight's gradient stays here, where it hides the sum of the input's.
  const auto lender = context_.tp.size() == 1 ? projection_.lender_of(pass, x) : nullptr;
  pass.tape->record([this, adapter, fp8, finds_bias_gradient, lender,
                     saved_x = lender ? Saved() : projection_.save_input(x), x_grad = x.grad,
                     y_grad = y.grad] {
    const TensorParallel& tp = context_.tp;
    const auto grad = projection_.prepare(y_grad.take());
    Arriving input = saved_x ? tp.gather_tokens(saved_x()) : Arriving({});
    Tensor partial = x_grad.wanted() ? projection_.input_gradient(grad) : Tensor();
    const Tensor low_grad = adapter.backward(grad.plain, partial);
    Arriving input_grad = partial ? tp.sum_partials(std::exchange(partial, {})) : Arriving({});
    if (finds_bias_gradient) add_bias_gradient(context_.backend, bias_, grad.plain);
    if (lender) {
      *lender = projection_.weight_gradient_from(grad, fp8);
    } else if (adapter) {
      adapter.finish(low_grad, input.wait());
    } else if (saved_x) {
      projection_.add_weight_gradient(grad, input.wait(), fp8);
    }
    x_grad.add(context_.backend, input_grad.wait());
  });
  return y;
}

Saved ColumnParallelLinear::replay(const Pass& pass, const Var& x) const {
  return [this, pass, saved_x = x.save()] {
    Tape silent(false);
    return (*this)(pass.again(silent), {saved_x()}).value;
  };
}

RowParallelLinear::RowParallelLinear(const LayerContext& context, const LinearSpec& spec,
                                     double dropout)
    : context_(context),
      projection_(context, spec, Split::cols),
      bias_(declare_bias(context, spec, Split::none)),
      dropout_(name_of(spec), dropout) {}

// The pieces are runs of outputs, since those of tokens would cut across the ranks' blocks.
Tensor RowParallelLinear::summed_in_pieces(const Tensor& x, const Fp8Pass& fp8,
                                           const Adapter::Run& adapter) const {
  constexpr int64_t kPieces = 4;
  constexpr int64_t kAlignedOutputs = 16;
  Backend& backend = context_.backend;
  const int64_t outputs = projection_.outputs();
  const int64_t step = round_up(ceil_div(outputs, kPieces), kAlignedOutputs);
  const Operand input = projection_.input_operand(x, fp8);
  const Operand weight = projection_.weight_operand(fp8);
  std::vector<Arriving> sums;
  for (int64_t first = 0; first < outputs; first += step) {
    const Tensor partial = backend.empty(x.dtype(), {x.rows(), std::min(step, outputs - first)});
    projection_.multiply(input, weight, first, partial);
    adapter.add_to(partial, first);
    sums.push_back(context_.tp.sum_partials(partial));
  }
  Tensor out = backend.empty(x.dtype(), {context_.tp.own_tokens(x).rows(), outputs});
  for (int64_t first = 0; Arriving & arriving : sums) {
    const Tensor sum = arriving.wait();
    backend.run(Copy{sum, out.slice_cols(std::exchange(first, first + step), sum.cols())});
  }
  return out;
}

Var RowParallelLinear::operator()(const Pass& pass, const Var& x, const Var& residual) const {
  const TensorParallel& tp = context_.tp;
  const Dropout dropout = dropout_.over(context_, tp.own_tokens(pass.token_keys), pass.training);
  const Tensor bias = value_or_absent(bias_);
  const Adapter::Run adapter = projection_.begin_adapter(pass, x.value.rows());
  adapter.take(x.value);
  const Fp8Pass fp8 = projection_.scales_for(pass, x.value);
  Tensor out;
  if (tp.size() == 1 && !dropout) {
    out = projection_.forward(x.value, fp8, bias, residual.value);
    adapter.add_to(out);
  } else if (tp.overlaps()) {
    out = summed_in_pieces(x.value, fp8, adapter);
    context_.backend.run(DropoutAdd{out, bias, residual.value, dropout, out});
  } else {
    const Tensor partial = projection_.forward(x.value, fp8, {});
    adapter.add_to(partial);
    const Tensor sum = tp.sum_partials(partial).wait();
    // A block of tokens would keep the whole buffer alive.
    out = tp.sequence_parallel() ? context_.backend.empty_like(sum) : sum;
    context_.backend.run(DropoutAdd{sum, bias, residual.value, dropout, out});
  }

  Var y = pass.tape->track(out);
  const auto lender = projection_.lender_of(pass, x);
  pass.tape->record([this, adapter, dropout, fp8, lender,
                     saved_x = lender ? Saved() : projection_.save_input(x), x_grad = x.grad,
                     residual_grad = residual.grad, y_grad = y.grad] {
    Backend& backend = context_.backend;
    const Tensor out_grad = y_grad.take();
    const GradientSink bias_grad = gradient_or_absent(bias_);
    residual_grad.add(backend, out_grad, dropout ? GradientSink() : bias_grad);
    const Tensor own_grad = dropout_gradient(backend, dropout, out_grad, 1, bias_grad);
    Arriving all_grads = context_.tp.gather_tokens(own_grad);
    Tensor input = saved_x && !adapter ? saved_x() : Tensor();
    const auto grad = projection_.prepare(all_grads.wait());
    if (input) projection_.add_weight_gradient(grad, std::exchange(input, {}), fp8);
    if (lender) *lender = projection_.weight_gradient_from(grad, fp8);
    const Tensor input_grad = projection_.input_gradient(grad);
    if (adapter) adapter.finish(adapter.backward(grad.plain, input_grad), saved_x());
    x_grad.add(backend, input_grad);
  });
  return y;
}

ReplicatedLinear::ReplicatedLinear(const LayerContext& context, const LinearSpec& spec, bool wide)
    : backend_(context.backend),
      projection_(context, spec, Split::none, /*exact=*/wide),
      bias_(declare_bias(context, spec, Split::none)),
      wide_(wide) {}

Var ReplicatedLinear::operator()(const Pass& pass, const Var& x) const {
  const Fp8Pass fp8 = projection_.scales_for(pass, x.value);
  Var y = pass.tape->track(projection_.forward(x.value, fp8, value_or_absent(bias_), {}, wide_));
  const Adapter::Run adapter = projection_.begin_adapter(pass, x.value.rows());
  adapter.take(x.value);
  adapter.add_to(y.value);
  pass.tape->record([this, adapter, fp8, dtype = x.value.dtype(),
                     saved_x = projection_.save_input(x), x_grad = x.grad, y_grad = y.grad] {
    const Tensor given = y_grad.take();
    add_bias_gradient(backend_, bias_, given);
    const auto grad = projection_.prepare(as_type(backend_, given, dtype));
    if (saved_x && !adapter) projection_.add_weight_gradient(grad, saved_x(), fp8);
    const Tensor input_grad = x_grad.wanted() ? projection_.input_gradient(grad) : Tensor();
    if (adapter) adapter.finish(adapter.backward(grad.plain, input_grad), saved_x());
    x_grad.add(backend_, input_grad);
  });
  return y;
}

}  // namespace bevatron
