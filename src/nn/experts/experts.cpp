#include "nn/experts/experts.h"

#include "nn/adapter.h"
#include "nn/residual.h"

namespace bevatron {
namespace {

Param& declare_stack(const LayerContext& context, const std::string& prefix, IndexRange experts,
                     const std::vector<Segment>& outputs, std::string_view suffix, ParamSpec spec) {
  for (int64_t e = experts.first; e < experts.first + experts.count; ++e) {
    for (const auto& [name, rows] : outputs) {
      spec.segments.push_back({fmt::format("{}{}.{}.{}", prefix, e, name, suffix), rows});
    }
  }
  spec.of_experts = true;
  spec.matrices = experts.count;
  return context.params.declare(std::move(spec));
}

Var converted(Backend& backend, const Pass& pass, const Var& x, DType dtype) {
  Var y = pass.tape->track(as_type(backend, x.value, dtype));
  pass.tape->record([&backend, before = x.value.dtype(), x_grad = x.grad, y_grad = y.grad] {
    x_grad.add(backend, as_type(backend, y_grad.take(), before));
  });
  return y;
}

}  // namespace

Experts::Experts(const LayerContext& context, const std::string& prefix, int64_t count,
                 const MlpConfig& config)
    : context_(context),
      config_(config),
      fp8_(context.fp8_for(prefix)),
      held_(deal_units(count, 1, context.experts.rank() / context.experts.grid.tp,
                       context.experts.grid.ep)),
      up_(declare_stack(context, prefix, held_, config.up_outputs(), "weight",
                        {.cols = config.hidden,
                         .init = {config.init_std},
                         .split = Split::rows,
                         .nf4 = context.holds_nf4()})),
      up_bias_(config.bias ? &declare_stack(context, prefix, held_, config.up_outputs(), "bias",
                                            {.split = Split::rows})
                           : nullptr),
      down_(declare_stack(context, prefix, held_, {{"down", config.hidden}}, "weight",
                          {.cols = config.width,
                           .init = {config.output_init_std},
                           .split = Split::cols,
                           .nf4 = context.holds_nf4()})),
      down_bias_(config.bias
                     ? &declare_stack(context, prefix, held_, {{"down", config.hidden}}, "bias", {})
                     : nullptr),
      up_pairs_(declare_pairs(prefix, config.up_outputs(), up_)),
      down_pairs_(declare_pairs(prefix, {{"down", config.hidden}}, down_)) {}

Experts::Pairs Experts::declare_pairs(const std::string& prefix,
                                      const std::vector<Segment>& outputs,
                                      const Param& stack) const {
  const AdapterSpec* adapter = context_.adapter;
  const std::string& first = outputs.front().name;
  const AdaptedModule* module =
      adapter != nullptr ? adapter->module_of(prefix + "*." + first) : nullptr;
  if (module == nullptr) return {};
  const auto split_if = [&](Split axis) { return stack.spec().split == axis ? axis : Split::none; };
  return {&declare_stack(
              context_, prefix, held_, {{first, module->rank}}, kAdapterInputSuffix.substr(1),
              with_adapter_init({.cols = stack.spec().cols, .split = split_if(Split::cols)})),
          &declare_stack(context_, prefix, held_, outputs, kAdapterOutputSuffix.substr(1),
                         {.cols = module->rank, .split = split_if(Split::rows)}),
          static_cast<float>(adapter->scale_of(*module))};
}

Tensor Experts::add_pairs(const Pairs& pairs, const Operands& x, const Tensor& out,
                          const SortedRows& rows) const {
  if (pairs.a == nullptr || !context_.adapter_on) return {};
  Tensor low = product(x.values, x.ids, *pairs.a, true, rows);
  context_.backend.run(DropoutAdd{.x = low, .out = low, .scale = pairs.scale});
  context_.backend.run(
      GroupedMatmul{{low, pairs.b->value(), out, false, true, {}, out}, rows.offsets});
  return low;
}

// The matrix that is not split gets its whole gradient on each rank, from a sum of few columns.
void Experts::pairs_backward(const Pairs& pairs, const Tensor& low, const Operands& x,
                             const Operands& grad, const Tensor& x_grad,
                             const SortedRows& rows) const {
  Backend& backend = context_.backend;
  const bool splits_a = pairs.a->spec().split != Split::none;
  const Tensor low_grad = product(grad.values, grad.ids, *pairs.b, false, rows);
  backend.run(DropoutAdd{.x = low_grad, .out = low_grad, .scale = pairs.scale});
  add_gradient(*pairs.b,
               {{grad.values, splits_a ? sum_over_sharers(low) : low}, rows.offsets, grad.ids});
  add_gradient(
      *pairs.a,
      {{splits_a ? low_grad : sum_over_sharers(low_grad), x.values}, rows.offsets, {}, x.ids});
  if (!x_grad) return;
  backend.run(
      GroupedMatmul{{low_grad, pairs.a->value(), x_grad, false, false, {}, x_grad}, rows.offsets});
}

Tensor Experts::sum_over_sharers(const Tensor& partial) const {
  const int sharers = context_.experts.grid.tp;
  if (sharers == 1) return partial;
  Backend& backend = context_.backend;
  Communicator& ranks = *context_.experts.ranks;
  const int first = ranks.rank() / sharers * sharers;
  std::vector<Tensor> sent(ranks.size(), partial.slice_rows(0, 0));
  std::vector<Tensor> received = sent;
  for (int rank = first; rank < first + sharers; ++rank) {
    sent[rank] = partial;
    received[rank] = backend.empty_like(partial);
  }
  ranks.all_to_all(sent, received, "the sum for the experts' adapters").wait();
  backend.run(Copy{partial, received[ranks.rank()]});  // The exchange leaves that out.
  const Tensor& sum = received[first];
  for (int rank = first + 1; rank < first + sharers; ++rank)
    backend.run(DropoutAdd{.x = sum, .residual = received[rank], .out = sum});
  return sum;
}

// The weights multiply the activations rather than the outputs, which then need not be saved.
Var Experts::operator()(const Pass& pass, const Var& x, const Var& weights,
                        const SortedRows& rows) const {
  const Var scales = rows.take_weights(pass, weights);
  const Var h =
      activate(context_, pass, config_.activation, enter(pass, x, rows), config_.limits, scales);
  Var y = leave(pass, h, down_, down_pairs_, rows);
  // Of the ranks that share an expert, one adds its bias: a matrix whose one input is the weight.
  if (down_bias_ == nullptr || down_bias_->is_replica()) return y;
  const Var narrow = converted(context_.backend, pass, scales, x.value.dtype());
  return add_term(context_, pass, y, leave(pass, narrow, *down_bias_, {}, rows));
}

Tensor Experts::product(const Tensor& x, const Tensor& ids, const Param& stack, bool transposed,
                        const SortedRows& rows, const Tensor& bias) const {
  const int64_t width = transposed ? stack.shape().rows / held_.count : stack.shape().cols;
  Tensor out = context_.backend.empty(x.dtype(), {rows.count(), width});
  const ExpertRounding rounding = rounding_for(stack);
  const Tensor matrices =
      rounding.matrices(stack.matrix(x.dtype(), {0, stack.shape().rows}), held_.count,
                        transposed ? Summed::along_rows : Summed::down_columns);
  const Operands a = rounding.rows(transposed ? Fp8Role::input : Fp8Role::gradient,
                                   Summed::along_rows, {x, ids}, rows);
  context_.backend.run(
      GroupedMatmul{{a.values, matrices, out, false, transposed, bias}, rows.offsets, a.ids});
  return out;
}

void Experts::add_gradient(Param& stack, GroupedMatmul op) const {
  const GradientSink sink = stack.gradient();
  op.all.out = sink.sum;
  op.all.transpose_a = true;
  if (sink.accumulate) op.all.addend = sink.sum;
  context_.backend.run(op);
}

void Experts::add_weight_gradient(Param& stack, const Operands& grad, const Operands& x,
                                  const SortedRows& rows) const {
  const ExpertRounding rounding = rounding_for(stack);
  const Operands a = rounding.rows(Fp8Role::gradient, Summed::down_columns, grad, rows);
  const Operands b = rounding.rows(Fp8Role::input, Summed::down_columns, x, rows);
  add_gradient(stack, {{a.values, b.values}, rows.offsets, a.ids, b.ids});
}

Var Experts::enter(const Pass& pass, const Var& x, const SortedRows& rows) const {
  Var y =
      pass.tape->track(product(x.value, rows.tokens, up_, true, rows, value_or_absent(up_bias_)));
  const Tensor low = add_pairs(up_pairs_, {x.value, rows.tokens}, y.value, rows);
  pass.tape->record([this, rows, low, saved_x = up_.frozen() && !low ? Saved() : x.save(),
                     x_grad = x.grad, y_grad = y.grad] {
    Backend& backend = context_.backend;
    const Tensor grad = y_grad.take();
    if (!up_.frozen()) add_weight_gradient(up_, {grad}, {saved_x(), rows.tokens}, rows);
    if (up_bias_ != nullptr && !up_bias_->frozen()) {
      const auto [sums, accumulate] = up_bias_->gradient();
      for (int64_t e = 0; e < held_.count; ++e) {
        backend.run(SumRows{grad.slice_rows((*rows.starts)[e], rows.count_of(e)),
                            {sums.slice_rows(e * grad.cols(), grad.cols()), accumulate}});
      }
    }
    const Tensor rows_grad = x_grad.wanted() ? product(grad, {}, up_, false, rows) : Tensor();
    if (low) pairs_backward(up_pairs_, low, {saved_x(), rows.tokens}, {grad}, rows_grad, rows);
    if (rows_grad) x_grad.add(backend, rows.sum(rows_grad));
  });
  return y;
}

Var Experts::leave(const Pass& pass, const Var& h, Param& stack, const Pairs& pairs,
                   const SortedRows& rows) const {
  const Tensor out = product(h.value, {}, stack, true, rows);
  const Tensor low = add_pairs(pairs, {h.value}, out, rows);
  Var y = pass.tape->track(rows.sum(out));
  pass.tape->record([this, &stack, pairs, rows, low,
                     saved_h = stack.frozen() && !low ? Saved() : h.save(), h_grad = h.grad,
                     y_grad = y.grad] {
    const Tensor grad = y_grad.take();
    if (!stack.frozen()) add_weight_gradient(stack, {grad, rows.tokens}, {saved_h()}, rows);
    const Tensor rows_grad = product(grad, rows.tokens, stack, false, rows);
    if (low) pairs_backward(pairs, low, {saved_h()}, {grad, rows.tokens}, rows_grad, rows);
    h_grad.add(context_.backend, rows_grad);
  });
  return y;
}

}  // namespace bevatron
