#include "nn/latent_attention.h"

#include <memory>

#include "base/numbers.h"
#include "nn/kv_cache.h"

namespace bevatron {
namespace {

std::optional<ReplicatedLinear> make_query_down(const LayerContext& context,
                                                const std::string& prefix,
                                                const AttentionConfig& config, int64_t rank) {
  if (rank == 0) return std::nullopt;
  return ReplicatedLinear(
      context, {prefix, {{"query_down", rank}}, config.hidden, config.qkv_bias, config.init_std});
}

std::optional<Norm> make_latent_norm(const LayerContext& context, const std::string& name,
                                     int64_t rank, const LatentConfig& latent) {
  if (rank == 0 || !latent.shape.normed) return std::nullopt;
  return Norm(context, name, rank, latent.norm);
}

Tensor dense_copy(Backend& backend, const Tensor& view) {
  Tensor copy = backend.empty_like(view);
  backend.run(Copy{view, copy});
  return copy;
}

/// int32 [count]: each number from 0 on, `repeats` times.
Tensor counting(Backend& backend, int64_t count, int64_t repeats) {
  // Where nothing is computed, fp32 takes the same room but none of the host's time.
  if (!backend.computes()) return backend.empty(DType::f32, {count});
  std::vector<int32_t> numbers;
  numbers.reserve(count);
  for (int32_t number = 0; std::ssize(numbers) < count; ++number)
    numbers.insert(numbers.end(), repeats, number);
  return upload(backend, numbers);
}

/// int32 [rows * cols]: for each element of the transpose, its place in a row-major matrix.
Tensor transposed_places(Backend& backend, Shape shape) {
  std::vector<int32_t> places(shape.count());
  for (int64_t i = 0; i < shape.count(); ++i)
    places[i] = static_cast<int32_t>(i % shape.rows * shape.cols + i / shape.rows);
  return upload(backend, places);
}

}  // namespace

int64_t LatentConfig::multiplications(const AttentionConfig& attention, int64_t keys) const {
  const int64_t hidden = attention.hidden;
  const int64_t query_width = attention.heads * attention.head_size;
  const int64_t value_width = attention.heads * shape.value_size;
  const int64_t queries =
      shape.query_rank > 0 ? shape.query_rank * (hidden + query_width) : hidden * query_width;
  const int64_t keys_and_values =
      hidden * (shape.key_value_rank + shape.rotary_size) +
      shape.key_value_rank * (attention.heads * shape.plain_size + value_width);
  const int64_t seen = attention.window > 0 ? std::min(attention.window, keys) : keys;
  return queries + keys_and_values + seen * (query_width + value_width) + value_width * hidden;
}

LatentAttention::LatentAttention(const LayerContext& context, const std::string& prefix,
                                 const AttentionConfig& attention, const LatentConfig& latent)
    : context_(context),
      config_(attention),
      shape_(latent.shape),
      recompute_expansion_(latent.recompute_expansion),
      heads_(attention.heads / context.tp.size()),
      padded_size_(std::max(attention.head_size, shape_.value_size)),
      query_down_(make_query_down(context, prefix, attention, shape_.query_rank)),
      query_norm_(make_latent_norm(context, prefix + "query_norm", shape_.query_rank, latent)),
      query_up_(
          context,
          {.prefix = prefix,
           .outputs = {{query_down_ ? "query_up" : "query", attention.heads * attention.head_size}},
           .inputs = query_down_ ? shape_.query_rank : attention.hidden,
           .init_std = attention.init_std}),
      key_value_down_(context,
                      {.prefix = prefix,
                       .outputs = {{"key_value_down", shape_.key_value_rank + shape_.rotary_size}},
                       .inputs = attention.hidden,
                       .bias = attention.qkv_bias,
                       .init_std = attention.init_std}),
      key_value_norm_(
          make_latent_norm(context, prefix + "key_value_norm", shape_.key_value_rank, latent)),
      key_value_up_(
          context,
          {.prefix = prefix,
           .outputs = {{"key_value_up", attention.heads * (shape_.plain_size + shape_.value_size)}},
           .inputs = shape_.key_value_rank,
           .init_std = attention.init_std}),
      dropout_(prefix + "weights", attention.weight_dropout),
      output_(context,
              {.prefix = prefix,
               .outputs = {{"output", attention.hidden}},
               .inputs = attention.heads * shape_.value_size,
               .bias = attention.output_bias,
               .init_std = attention.output_init_std},
              attention.output_dropout) {
  require(attention.heads % context.tp.size() == 0, "heads must divide among the ranks");
}

Branch LatentAttention::operator()(const Pass& pass, const Var& x) const {
  const Var query_latent = query_latent_of(pass, x);
  const Var queries = query_up_(pass, query_latent);
  const auto [latent, rotary_key] = latent_and_key_of(pass, x);
  if (pass.cache == nullptr)
    return {output_, pass, attend(pass, queries, query_latent, latent, rotary_key)};
  return {output_, pass, {attend_to_cache(pass, queries.value, latent.value, rotary_key.value)}};
}

Var LatentAttention::query_latent_of(const Pass& pass, Var x) const {
  if (query_down_) x = (*query_down_)(pass, x);
  if (query_norm_) x = (*query_norm_)(pass, x);
  return x;
}

std::pair<Var, Var> LatentAttention::latent_and_key_of(const Pass& pass, const Var& x) const {
  Backend& backend = context_.backend;
  const int64_t rank = shape_.key_value_rank;
  const Var both = key_value_down_(pass, x);
  const Var latent = pass.tape->track(dense_copy(backend, both.value.slice_cols(0, rank)));
  const Var key =
      pass.tape->track(dense_copy(backend, both.value.slice_cols(rank, shape_.rotary_size)));
  pass.tape->record([&backend, rank, dtype = both.value.dtype(), shape = both.value.shape(),
                     both_grad = both.grad, latent_grad = latent.grad, key_grad = key.grad] {
    const Tensor grad = backend.empty(dtype, shape);
    backend.run(Copy{latent_grad.take(), grad.slice_cols(0, rank)});
    backend.run(Copy{key_grad.take(), grad.slice_cols(rank, shape.cols - rank)});
    both_grad.add(backend, grad);
  });
  return {key_value_norm_ ? (*key_value_norm_)(pass, latent) : latent, key};
}

Var LatentAttention::attend(const Pass& pass, const Var& queries, const Var& query_latent,
                            const Var& latent, const Var& rotary_key) const {
  Backend& backend = context_.backend;
  const RotaryAngles angles = angles_of(pass);
  Arriving all_keys = context_.tp.gather_tokens(rotary_key.value);
  rotate(angles, queries.value, config_.head_size, false);
  const Var expanded = key_value_up_(pass, latent);
  const auto core =
      std::make_shared<Core>(Core{{backend, pass, config_.exchange, describe(pass, queries.value)},
                                  expanded.value,
                                  all_keys.wait()});
  rotate(angles, core->rotary_key, shape_.rotary_size, false);

  Var y = pass.tape->track(heads_of(*core));
  y.replay = [this, core] { return heads_of(*core); };
  if (config_.recompute_core) core->attention.drop_results();
  if (recompute_expansion_ && pass.tape->recording())
    drop_expansion(pass, *core, query_latent, latent);
  pass.tape->record([this, &backend, core, angles, queries_grad = queries.grad,
                     expanded_grad = expanded.grad, key_grad = rotary_key.grad, y_grad = y.grad] {
    const int64_t plain = shape_.plain_size;
    const int64_t values = shape_.value_size;
    AttentionGrads grads{resized(y_grad.take(), padded_size_)};
    for (Tensor* grad : {&grads.query, &grads.key, &grads.value})
      *grad = backend.empty_like(grads.out);
    lay_out_keys(*core);
    core->attention.backward(grads);
    core->attention.drop_keys();

    const Tensor shared = backend.empty_like(core->rotary_key);
    backend.run(MixRows{
        .rows = by_head(grads.key).slice_cols(plain, shape_.rotary_size),
        .places = counting(backend, shared.rows() * heads_, 1).reshape({shared.rows(), heads_}),
        .out = shared});
    rotate(angles, shared, shape_.rotary_size, true);
    Arriving of_all_heads = context_.tp.sum_partials(shared);

    const Tensor joined = backend.empty_like(core->expanded);
    backend.run(
        Copy{by_head(grads.key).slice_cols(0, plain), by_head(joined).slice_cols(0, plain)});
    backend.run(Copy{by_head(grads.value).slice_cols(0, values),
                     by_head(joined).slice_cols(plain, values)});
    expanded_grad.add(backend, joined);
    const Tensor turned = resized(grads.query, config_.head_size);
    rotate(angles, turned, config_.head_size, true);
    queries_grad.add(backend, turned);
    key_grad.add(backend, of_all_heads.wait());
  });
  return y;
}

void LatentAttention::drop_expansion(const Pass& pass, Core& core, const Var& query_latent,
                                     const Var& latent) const {
  core.attention.drop_queries();
  core.expanded = {};
  core.restore = [this, angles = angles_of(pass), queries = query_up_.replay(pass, query_latent),
                  expanded = key_value_up_.replay(pass, latent)](Core& dropped) {
    const Tensor turned = queries();
    rotate(angles, turned, config_.head_size, false);
    dropped.attention.restore_queries(resized(turned, padded_size_));
    dropped.expanded = expanded();
  };
}

// With a head's two up matrices K and V, its score q . (K latent) is (K^T q) . latent, and its mix
// of values is V times the mix of latents. So all heads read the cache as it is.
Tensor LatentAttention::attend_to_cache(const Pass& pass, const Tensor& queries,
                                        const Tensor& latent, const Tensor& rotary_key) const {
  Backend& backend = context_.backend;
  const DType dtype = queries.dtype();
  const int64_t tokens = queries.rows();
  const int64_t plain = shape_.plain_size;
  const int64_t rank = shape_.key_value_rank;
  const int64_t turned = shape_.rotary_size;
  Tensor rows = backend.empty(dtype, {latent.rows(), rank + turned});
  backend.run(Copy{latent, rows.slice_cols(0, rank)});
  backend.run(Copy{rotary_key, rows.slice_cols(rank, turned)});
  rows = context_.tp.gather_tokens(rows).wait();
  rotate(angles_of(pass), rows.slice_cols(rank, turned), turned, false);
  rotate(angles_of(pass), queries, config_.head_size, false);
  const Tensor table = pass.cache->store(&key_value_down_, rows, 1);

  // The products take one head's tokens together, and attention one token's heads.
  const Tensor head_by_head = transposed_places(backend, {tokens, heads_});
  const Tensor token_by_token = transposed_places(backend, {heads_, tokens});
  std::vector<int32_t> starts(heads_ + 1);
  for (int64_t head = 0; head <= heads_; ++head) starts[head] = static_cast<int32_t>(head * tokens);
  const Tensor offsets = upload(backend, starts);
  const Tensor up = up_matrices(pass);

  const Tensor wide = backend.zeros(dtype, {tokens * heads_, plain + shape_.value_size});
  backend.run(Copy{by_head(queries).slice_cols(0, plain), wide.slice_cols(0, plain)});
  const Tensor latents = backend.empty(dtype, {wide.rows(), rank});
  backend.run(GroupedMatmul{{wide, up, latents}, offsets, head_by_head});
  const Tensor absorbed = backend.empty(dtype, {tokens, heads_ * (rank + turned)});
  backend.run(GatherRows{{latents, token_by_token}, by_head(absorbed).slice_cols(0, rank)});
  backend.run(
      Copy{by_head(queries).slice_cols(plain, turned), by_head(absorbed).slice_cols(rank, turned)});
  backend.run(PagedAttention{.query = absorbed,
                             .keys = table,
                             .values = table.slice_cols(0, rank),
                             .sequences = pass.cache->sequences(),
                             .out = latents.reshape({tokens, heads_ * rank}),
                             .scale = config_.scale.value_or(1 / std::sqrt(config_.head_size)),
                             .window = config_.window,
                             .soft_cap = config_.soft_cap});
  backend.run(GroupedMatmul{
      {.a = latents, .b = up, .out = wide, .transpose_b = true}, offsets, head_by_head});
  Tensor heads = backend.empty(dtype, {tokens, heads_ * shape_.value_size});
  backend.run(
      GatherRows{{wide.slice_cols(plain, shape_.value_size), token_by_token}, by_head(heads)});
  return heads;
}

// What an adapted layer makes of the identity is the transpose of its whole matrix.
Tensor LatentAttention::up_matrices(const Pass& pass) const {
  if (!key_value_up_.adapted()) return key_value_up_.weight();
  Tensor& merged = pass.cache->derived(&key_value_up_);
  if (merged) return merged;
  Backend& backend = context_.backend;
  const int64_t rank = shape_.key_value_rank;
  const Shape shape{round_up(rank, context_.tp.size()), rank};
  std::vector<float> ones(shape.count());
  for (int64_t i = 0; i < rank; ++i) ones[i * rank + i] = 1;
  const Tensor identity =
      as_type(backend, upload(backend, ones).reshape(shape), context_.params.dtype());
  const Tensor transposed = key_value_up_(pass, {context_.tp.own_tokens(identity)}).value;
  merged = backend.empty(identity.dtype(), {transposed.cols(), rank});
  backend.run(Matmul{.a = transposed, .b = identity, .out = merged, .transpose_a = true});
  return merged;
}

Attention LatentAttention::describe(const Pass& pass, const Tensor& queries) const {
  return {.query = resized(queries, padded_size_),
          .query_offsets = pass.segment_offsets,
          .key_offsets = pass.segment_offsets,
          .head_size = padded_size_,
          .dropout = dropout_.over(context_, pass.token_keys, pass.training),
          .first_head = context_.tp.rank() * heads_,
          .window = config_.window,
          .scale = config_.scale.value_or(1 / std::sqrt(config_.head_size)),
          .soft_cap = config_.soft_cap};
}

void LatentAttention::lay_out_keys(Core& core) const {
  if (core.restore) std::exchange(core.restore, {})(core);
  Backend& backend = context_.backend;
  const int64_t plain = shape_.plain_size;
  const Tensor parts = by_head(core.expanded);
  const auto room_for = [&](int64_t size) {
    const Shape shape{core.expanded.rows(), heads_ * padded_size_};
    return size < padded_size_ ? backend.zeros(parts.dtype(), shape)
                               : backend.empty(parts.dtype(), shape);
  };
  const Tensor key = room_for(config_.head_size);
  backend.run(Copy{parts.slice_cols(0, plain), by_head(key).slice_cols(0, plain)});
  const RowLookup for_each_head{core.rotary_key, counting(backend, parts.rows(), heads_)};
  backend.run(GatherRows{for_each_head, by_head(key).slice_cols(plain, shape_.rotary_size)});
  const Tensor value = room_for(shape_.value_size);
  backend.run(Copy{parts.slice_cols(plain, shape_.value_size),
                   by_head(value).slice_cols(0, shape_.value_size)});
  core.attention.set_keys(key, value);
}

Tensor LatentAttention::heads_of(Core& core) const {
  if (!core.attention.has_results()) lay_out_keys(core);
  const Tensor heads = core.attention.heads();
  core.attention.drop_keys();
  return resized(heads, shape_.value_size);
}

RotaryAngles LatentAttention::angles_of(const Pass& pass) const {
  return config_.rotary != nullptr ? pass.*config_.rotary : RotaryAngles();
}

// The op turns a head's first channels, so it is shown heads that start at their rotary part. The
// last of those has nothing behind it.
void LatentAttention::rotate(const RotaryAngles& angles, const Tensor& x, int64_t head_size,
                             bool inverse) const {
  if (!angles.table) return;
  const int64_t turned = shape_.rotary_size;
  const auto turn = [&](int64_t first, int64_t width, int64_t size) {
    context_.backend.run(Rotation{x.slice_cols(first, width), angles.rows, angles.table, size,
                                  config_.rotary_interleaved, inverse});
  };
  if (x.cols() > head_size) turn(head_size - turned, x.cols() - head_size, head_size);
  turn(x.cols() - turned, turned, turned);
}

Tensor LatentAttention::by_head(const Tensor& x) const {
  return x.reshape({x.rows() * heads_, x.cols() / heads_});
}

Tensor LatentAttention::resized(const Tensor& x, int64_t size) const {
  Backend& backend = context_.backend;
  const Shape shape{x.rows(), heads_ * size};
  if (x.shape() == shape) return x;
  Tensor out =
      shape.cols > x.cols() ? backend.zeros(x.dtype(), shape) : backend.empty(x.dtype(), shape);
  const int64_t kept = std::min(size, x.cols() / heads_);
  backend.run(Copy{by_head(x).slice_cols(0, kept), by_head(out).slice_cols(0, kept)});
  return out;
}

}  // namespace bevatron
