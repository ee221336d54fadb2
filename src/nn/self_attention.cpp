#include "nn/self_attention.h"

#include <memory>

#include "nn/kv_cache.h"

namespace bevatron {
namespace {

/// Where the groups divide evenly, so does every tensor, and no unit is needed.
int64_t split_unit(const AttentionConfig& config, int ranks) {
  if (config.kv_groups % ranks == 0) return 0;
  require(config.kv_groups == config.heads && config.heads > ranks,
          "groups must divide among the ranks");
  return config.head_size;
}

std::vector<Segment> projected_segments(const AttentionConfig& config) {
  std::vector<Segment> segments{{"query", config.heads * config.head_size},
                                {"key", config.kv_groups * config.head_size},
                                {"value", config.kv_groups * config.head_size}};
  if (config.gated) segments.push_back({"gate", config.heads * config.head_size});
  return segments;
}

Param* declare_sinks(const LayerContext& context, const std::string& prefix,
                     const AttentionConfig& config) {
  if (config.softmax != SoftmaxKind::learnable) return nullptr;
  return &context.params.declare({.segments = {{prefix + "sinks.weight", config.heads}},
                                  .init = {config.init_std},
                                  .split = Split::rows,
                                  .unit = 1});
}

}  // namespace

SelfAttention::SelfAttention(const LayerContext& context, const std::string& prefix,
                             const AttentionConfig& config)
    : context_(context),
      config_(config),
      heads_(deal_units(config.heads, 1, context.tp.rank(), context.tp.size())),
      query_width_(heads_.count * config.head_size),
      kv_width_(query_width_ * config.kv_groups / config.heads),
      projections_(context, {prefix, projected_segments(config), config.hidden, config.qkv_bias,
                             config.init_std, split_unit(config, context.tp.size()), 0,
                             ParamRole::projections}),
      qk_norm_(config.qk_norm ? make_query_key_norm(context, prefix, *config.qk_norm, config.heads,
                                                    config.kv_groups, config.head_size)
                              : nullptr),
      sinks_(declare_sinks(context, prefix, config)),
      dropout_(prefix + "weights", config.weight_dropout),
      output_(context,
              {prefix,
               {{"output", config.hidden}},
               config.heads * config.head_size,
               config.output_bias,
               config.output_init_std,
               split_unit(config, context.tp.size())},
              config.output_dropout) {}

SelfAttention::Columns SelfAttention::columns_of(const Tensor& fused) const {
  const int64_t turned = query_width_ + kv_width_;
  return {fused.slice_cols(0, turned), fused.slice_cols(turned, kv_width_),
          config_.gated ? fused.slice_cols(turned + kv_width_, query_width_) : Tensor()};
}

Var SelfAttention::attend(const Pass& pass, const Var& fused) const {
  Backend& backend = context_.backend;
  const Columns input = columns_of(fused.value);
  Tensor turned = input.queries_and_keys;
  QueryKeyNorm::Backward norm_backward;
  if (qk_norm_) {
    turned = backend.empty_like(turned);
    norm_backward = qk_norm_->apply(input.queries_and_keys, turned, query_width_);
  }
  const RotaryAngles angles = config_.rotary != nullptr ? pass.*config_.rotary : RotaryAngles();
  rotate(angles, turned, false);
  const Attention op = describe(pass, turned, input.values);
  if (pass.cache != nullptr) return {apply_gates(input.gates, attend_to_cache(*pass.cache, op))};
  const auto core = std::make_shared<AttentionCore>(backend, pass, config_.exchange, op);

  const Saved result = [this, core, gates = input.gates] {
    return apply_gates(gates, core->heads());
  };
  Var y = pass.tape->track(result());
  y.replay = result;
  if (config_.recompute_core) core->drop_results();
  pass.tape->record([=, this, &backend, dtype = fused.value.dtype(), shape = fused.value.shape(),
                     gates = input.gates, fused_grad = fused.grad, y_grad = y.grad] {
    const Tensor grad = backend.empty(dtype, shape);
    const Columns grads = columns_of(grad);
    attend_backward(*core, gates, y_grad.take(), grads);
    rotate(angles, grads.queries_and_keys, true);
    if (norm_backward) norm_backward(grads.queries_and_keys);
    fused_grad.add(backend, grad);
  });
  return y;
}

void SelfAttention::rotate(const RotaryAngles& angles, const Tensor& queries_and_keys,
                           bool inverse) const {
  if (!angles.table) return;
  context_.backend.run(Rotation{queries_and_keys, angles.rows, angles.table, config_.head_size,
                                config_.rotary_interleaved, inverse});
}

Attention SelfAttention::describe(const Pass& pass, const Tensor& queries_and_keys,
                                  const Tensor& values) const {
  return {.query = queries_and_keys.slice_cols(0, query_width_),
          .key = queries_and_keys.slice_cols(query_width_, kv_width_),
          .value = values,
          .query_offsets = pass.segment_offsets,
          .key_offsets = pass.segment_offsets,
          .head_size = config_.head_size,
          .causal = config_.causal,
          .dropout = dropout_.over(context_, pass.token_keys, pass.training),
          .first_head = heads_.first,
          .window = config_.window,
          .scale = config_.scale,
          .soft_cap = config_.soft_cap,
          .sinks = config_.softmax == SoftmaxKind::off_by_one
                       ? context_.backend.zeros(DType::f32, {heads_.count})
                       : (sinks_ != nullptr ? sinks_->lasting_value() : Tensor())};
}

Tensor SelfAttention::attend_to_cache(KvCache& cache, const Attention& op) const {
  const PagedAttention paged{.query = op.query,
                             .keys = cache.store(&projections_, op.key, op.groups()),
                             .values = cache.store(&output_, op.value, op.groups()),
                             .groups = op.groups(),
                             .sequences = cache.sequences(),
                             .out = context_.backend.empty_like(op.query),
                             .scale = op.score_scale(),
                             .window = op.window,
                             .soft_cap = op.soft_cap,
                             .sinks = op.sinks};
  context_.backend.run(paged);
  return paged.out;
}

Tensor SelfAttention::apply_gates(const Tensor& gates, const Tensor& heads) const {
  if (!gates) return heads;
  Tensor out = context_.backend.empty_like(heads);
  context_.backend.run(Activate{Activation::sigmoid, gates, out, heads});
  return out;
}

void SelfAttention::attend_backward(AttentionCore& core, const Tensor& gates, Tensor out_grad,
                                    const Columns& grads) const {
  Backend& backend = context_.backend;
  const Tensor heads = core.heads();
  if (gates) {
    const Tensor heads_grad = backend.empty_like(heads);
    backend.run(
        ActivateBackward{Activation::sigmoid, gates, out_grad, grads.gates, heads, heads_grad});
    out_grad = heads_grad;
  }
  core.backward({out_grad, grads.queries_and_keys.slice_cols(0, query_width_),
                 grads.queries_and_keys.slice_cols(query_width_, kv_width_), grads.values,
                 sinks_ != nullptr ? sinks_->gradient() : GradientSink()});
}

}  // namespace bevatron
