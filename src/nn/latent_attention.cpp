#include "nn/latent_attention.h"

#include <array>
#include <memory>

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

Tensor one_segment(Backend& backend, int64_t rows) {
  return upload(backend, std::array{0, static_cast<int32_t>(rows)});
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

Tensor LatentAttention::attend_to_cache(const Pass& pass, const Tensor& queries,
                                        const Tensor& latent, const Tensor& rotary_key) const {
  Backend& backend = context_.backend;
  const int64_t rank = shape_.key_value_rank;
  const RotaryAngles angles = angles_of(pass);
  rotate(angles, queries, config_.head_size, false);
  rotate(angles, rotary_key, shape_.rotary_size, false);
  Tensor rows = backend.empty(latent.dtype(), {latent.rows(), rank + shape_.rotary_size});
  backend.run(Copy{latent, rows.slice_cols(0, rank)});
  backend.run(Copy{rotary_key, rows.slice_cols(rank, shape_.rotary_size)});
  rows = pass.cache->extend(&key_value_down_, rows);
  if (queries.rows() == 1 && !key_value_up_.adapted()) return attend_to_latents(queries, rows);

  // A prompt's many queries share the work of expanding, and then read narrower keys.
  Attention op = describe(pass, queries);
  op.key_offsets = one_segment(backend, rows.rows());
  Core core{{backend, pass, config_.exchange, op},
            key_value_up_(pass, {rows.slice_cols(0, rank)}).value,
            rows.slice_cols(rank, shape_.rotary_size)};
  return heads_of(core);
}

// With a head's two up matrices K and V, its score q . (K latent) is (K^T q) . latent, and its mix
// of values is V times the mix of latents. So the heads are rows that all read the cache as it is.
Tensor LatentAttention::attend_to_latents(const Tensor& queries, Tensor rows) const {
  Backend& backend = context_.backend;
  const DType dtype = queries.dtype();
  const int64_t plain = shape_.plain_size;
  const int64_t rank = shape_.key_value_rank;
  if (config_.window > 0 && rows.rows() > config_.window)
    rows = rows.slice_rows(rows.rows() - config_.window, config_.window);
  const Tensor up = key_value_up_.weight();
  const Tensor row_each = counting(backend, heads_ + 1, 1);

  const Tensor wide = backend.zeros(dtype, {heads_, plain + shape_.value_size});
  backend.run(Copy{by_head(queries).slice_cols(0, plain), wide.slice_cols(0, plain)});
  const Tensor absorbed = backend.empty(dtype, {heads_, rows.cols()});
  backend.run(GroupedMatmul{{wide, up, absorbed.slice_cols(0, rank)}, row_each});
  backend.run(Copy{by_head(queries).slice_cols(plain, shape_.rotary_size),
                   absorbed.slice_cols(rank, shape_.rotary_size)});

  const Attention op{.query = absorbed,
                     .key = rows,
                     .value = rows,
                     .query_offsets = one_segment(backend, heads_),
                     .key_offsets = one_segment(backend, rows.rows()),
                     .head_size = rows.cols(),
                     .causal = false,
                     .out = backend.empty_like(absorbed),
                     .log_sum = backend.empty(DType::f32, {1, heads_}),
                     .scale = config_.scale.value_or(1 / std::sqrt(config_.head_size)),
                     .soft_cap = config_.soft_cap};
  backend.run(op);
  backend.run(GroupedMatmul{
      {.a = op.out.slice_cols(0, rank), .b = up, .out = wide, .transpose_b = true}, row_each});
  return dense_copy(backend, wide.slice_cols(plain, shape_.value_size))
      .reshape({1, heads_ * shape_.value_size});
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
