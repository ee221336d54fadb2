#include "nn/cross_attention.h"

#include <memory>

namespace bevatron {
namespace {

LinearSpec input_spec(const std::string& prefix, const AttentionConfig& config,
                      std::initializer_list<const char*> outputs) {
  LinearSpec spec{prefix, {}, config.hidden, config.qkv_bias, config.init_std};
  for (const char* name : outputs) spec.outputs.push_back({name, config.heads * config.head_size});
  return spec;
}

}  // namespace

CrossAttention::CrossAttention(const LayerContext& context, const std::string& prefix,
                               const AttentionConfig& config)
    : context_(context),
      config_(config),
      query_(context, input_spec(prefix, config, {"query"})),
      key_value_(context, input_spec(prefix, config, {"key", "value"})),
      dropout_(prefix + "weights", config.weight_dropout),
      output_(context,
              {prefix,
               {{"output", config.hidden}},
               config.heads * config.head_size,
               config.output_bias,
               config.output_init_std},
              config.output_dropout) {
  require(config.heads % context.tp.size() == 0, "heads must divide among the ranks");
}

Var CrossAttention::attend(const Pass& pass, const Var& query, const Var& key_value,
                           const Tensor& key_offsets) const {
  Backend& backend = context_.backend;
  const int64_t width = query.value.cols();
  const auto op = std::make_shared<Attention>(
      Attention{.query = query.value,
                .key = key_value.value.slice_cols(0, width),
                .value = key_value.value.slice_cols(width, width),
                .query_offsets = pass.segment_offsets,
                .key_offsets = key_offsets,
                .head_size = config_.head_size,
                .causal = false,
                .dropout = dropout_.over(context_, pass.token_keys, pass.training),
                .first_head = context_.tp.rank() * width / config_.head_size});
  const Saved result = [&backend, op] {
    if (op->out) return op->out;
    op->out = backend.empty_like(op->query);
    op->log_sum = backend.empty(DType::f32, {op->heads(), op->query.rows()});
    backend.run(*op);
    return op->out;
  };
  Var y = pass.tape->track(result());
  y.replay = result;
  if (config_.recompute_core) op->out = op->log_sum = {};
  pass.tape->record([&backend, op, result, width, query_grad = query.grad,
                     key_value_grad = key_value.grad, y_grad = y.grad] {
    const Tensor of_query = backend.empty_like(result());
    const Tensor of_key_value = backend.empty(of_query.dtype(), {op->key.rows(), 2 * width});
    backend.run(AttentionBackward{*op,
                                  {y_grad.take(), of_query, of_key_value.slice_cols(0, width),
                                   of_key_value.slice_cols(width, width)}});
    query_grad.add(backend, of_query);
    key_value_grad.add(backend, of_key_value);
  });
  return y;
}

}  // namespace bevatron
