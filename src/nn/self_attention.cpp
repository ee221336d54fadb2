#include "nn/self_attention.h"

#include <array>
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

std::optional<HeadNorm> make_head_norm(const LayerContext& context, const std::string& prefix,
                                       const AttentionConfig& config) {
  if (!config.head_norm) return std::nullopt;
  return HeadNorm(context, prefix, config.head_size, *config.head_norm);
}

std::optional<QueryKeyNorm> make_qk_norm(const LayerContext& context, const std::string& prefix,
                                         const AttentionConfig& config) {
  if (!config.qk_norm_epsilon) return std::nullopt;
  require(config.kv_groups == config.heads, "a query-key norm needs a key for each head");
  return QueryKeyNorm(context, prefix, config.heads, config.head_size, *config.qk_norm_epsilon);
}

}  // namespace

SelfAttention::SelfAttention(const LayerContext& context, const std::string& prefix,
                             const AttentionConfig& config)
    : context_(context),
      config_(config),
      heads_(deal_units(config.heads, 1, context.tp.rank(), context.tp.size())),
      query_width_(heads_.count * config.head_size),
      kv_width_(query_width_ * config.kv_groups / config.heads),
      qkv_(context, {prefix,
                     {{"query", config.heads * config.head_size},
                      {"key", config.kv_groups * config.head_size},
                      {"value", config.kv_groups * config.head_size}},
                     config.hidden,
                     config.qkv_bias,
                     config.init_std,
                     split_unit(config, context.tp.size())}),
      qk_norm_(make_qk_norm(context, prefix, config)),
      head_norm_(make_head_norm(context, prefix, config)),
      dropout_(prefix + "weights", config.weight_dropout),
      output_(context,
              {prefix,
               {{"output", config.hidden}},
               config.heads * config.head_size,
               config.output_bias,
               config.output_init_std,
               split_unit(config, context.tp.size())},
              config.output_dropout) {}

Var SelfAttention::normalize(const Pass& pass, const Var& qkv) const {
  if (head_norm_) return (*head_norm_)(pass, qkv, query_width_, kv_width_);
  return qk_norm_ ? (*qk_norm_)(pass, qkv) : qkv;
}

Attention SelfAttention::describe(const Pass& pass, const Tensor& qkv) const {
  Tensor keys_and_values = qkv.slice_cols(query_width_, 2 * kv_width_);
  Tensor key_offsets = pass.segment_offsets;
  if (pass.cache != nullptr) {
    keys_and_values = pass.cache->extend(this, keys_and_values);
    const std::array offsets{0, static_cast<int32_t>(keys_and_values.rows())};
    key_offsets = upload(context_.backend, offsets);
  }
  return {.query = qkv.slice_cols(0, query_width_),
          .key = keys_and_values.slice_cols(0, kv_width_),
          .value = keys_and_values.slice_cols(kv_width_, kv_width_),
          .query_offsets = pass.segment_offsets,
          .key_offsets = key_offsets,
          .head_size = config_.head_size,
          .causal = config_.causal,
          .dropout = dropout_.over(context_, pass.token_keys, pass.training),
          .first_head = heads_.first};
}

void SelfAttention::run(Attention& op) const {
  op.out = context_.backend.empty_like(op.query);
  op.log_sum = context_.backend.empty(DType::f32, {op.heads(), op.query.rows()});
  context_.backend.run(op);
}

Var SelfAttention::attend(const Pass& pass, const Var& qkv) const {
  const auto rotate = [this, positions = pass.positions, table = pass.rotary_table](
                          const Tensor& fused, bool inverse) {
    if (!table) return;
    context_.backend.run(Rotation{fused.slice_cols(0, query_width_ + kv_width_), positions, table,
                                  config_.head_size, config_.rotary_interleaved, inverse});
  };
  rotate(qkv.value, false);
  const auto op = std::make_shared<Attention>(describe(pass, qkv.value));
  run(*op);

  Var y = pass.tape->track(op->out);
  y.replay = [this, op] {
    if (!op->out) run(*op);
    return op->out;
  };
  if (config_.recompute_core) op->out = op->log_sum = {};
  pass.tape->record([this, op, rotate, restore = y.replay, qkv_grad = qkv.grad, y_grad = y.grad] {
    const Tensor out = restore();
    const Tensor grad =
        context_.backend.empty(out.dtype(), {out.rows(), query_width_ + 2 * kv_width_});
    context_.backend.run(AttentionBackward{
        *op,
        {y_grad.take(), grad.slice_cols(0, query_width_), grad.slice_cols(query_width_, kv_width_),
         grad.slice_cols(query_width_ + kv_width_, kv_width_)}});
    rotate(grad, true);
    qkv_grad.add(context_.backend, grad);
  });
  return y;
}

}  // namespace bevatron
