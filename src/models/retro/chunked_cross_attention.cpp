#include "models/retro/chunked_cross_attention.h"

#include "nn/kv_cache.h"

namespace bevatron {
namespace {

std::optional<NeighbourEncoder> make_encoder(const LayerContext& context, const ModelSpec& config,
                                             int64_t layer, const Embedding& embedding,
                                             bool recompute_attention) {
  if (layer != first_cross_attention_layer(config.layers)) return std::nullopt;
  return std::optional<NeighbourEncoder>(std::in_place, context, config, embedding,
                                         recompute_attention);
}

}  // namespace

std::shared_ptr<RetroPass> RetroPass::begin(Backend& backend, const ModelSpec& config,
                                            const Pass& pass, const Microbatch& batch,
                                            RetroReading* reading) {
  if (!config.retro || !reads_neighbours(config)) return nullptr;
  const RetroConfig& retro = *config.retro;
  require((pass.cache != nullptr) == (reading != nullptr), "a Retro model generates with a search");
  ChunkPlan plan = reading != nullptr
                       ? reading->advance(batch.tokens, pass.cache->runs().front().first_position)
                       : plan_chunks(retro, batch);
  if (plan.reader_rows.empty()) return nullptr;

  std::vector<int64_t> keys;
  keys.reserve(plan.reader_rows.size());
  for (const int32_t row : plan.reader_rows) keys.push_back(batch.token_keys[row]);
  const auto shared = std::make_shared<RetroPass>(RetroPass{
      .readers = RowSelection(backend, plan.reader_rows, batch.token_count()),
      .reader_keys = upload(backend, keys),
      .reader_offsets = upload(backend, plan.reader_offsets),
      .encoded_offsets =
          even_offsets(backend, std::ssize(plan.reader_offsets) - 1, retro.tokens_per_chunk()),
      .gate = backend.empty(DType::f32, {config.hidden}),
      .encoded = pass.tape->track({}),
      .reading = reading});
  backend.run(Fill{shared->gate, static_cast<float>(retro.attention_gate)});
  shared->plan = std::move(plan);
  return shared;
}

ChunkedCrossAttention::ChunkedCrossAttention(const LayerContext& context, const ModelSpec& config,
                                             int64_t layer, const Embedding& embedding,
                                             bool recompute_attention)
    : backend_(context.backend),
      tokens_per_chunk_(config.retro.value().tokens_per_chunk()),
      norm_(context, fmt::format("layers.{}.cross_attention_norm", layer), config.hidden,
            config.norm),
      encoder_(make_encoder(context, config, layer, embedding, recompute_attention)),
      attention_(context, fmt::format("layers.{}.cross_attention.", layer),
                 cross_attention_config(config, recompute_attention)) {}

Var ChunkedCrossAttention::operator()(const Pass& pass, RetroPass& retro, const Var& x) const {
  const Var states = norm_(pass, x);  // [tokens, hidden]
  if (encoder_) encode(pass, retro, states);
  const Var key_value = keys_and_values(pass, retro);

  Pass readers = pass;
  readers.token_keys = retro.reader_keys;
  readers.segment_offsets = retro.reader_offsets;
  const Var read = attention_(readers, retro.readers.pick(pass, states), key_value,
                              retro.encoded_offsets)
                       .alone();  // [readers, hidden]
  return add_gated(pass, retro.gate, retro.readers.spread(pass, read), x);
}

void ChunkedCrossAttention::encode(const Pass& pass, RetroPass& retro, const Var& states) const {
  const Var all = pass.cache != nullptr ? Var{pass.cache->extend(this, states.value)} : states;
  if (retro.plan.chunk_rows.empty()) return;
  const RowSelection chunks(backend_, retro.plan.chunk_rows, all.value.rows());
  const Var encoded = encoder_.value()(pass, retro.plan, chunks.pick(pass, all));
  retro.encoded.value = encoded.value;
  pass.tape->record(
      [this, from = retro.encoded.grad, to = encoded.grad] { to.add(backend_, from.take()); });
}

Var ChunkedCrossAttention::keys_and_values(const Pass& pass, const RetroPass& retro) const {
  if (retro.plan.chunk_rows.empty()) return {retro.reading->latest(this)};
  Var all = attention_.keys_and_values(pass, retro.encoded);
  if (retro.reading != nullptr) {
    retro.reading->latest(this) =
        all.value.slice_rows(all.value.rows() - tokens_per_chunk_, tokens_per_chunk_);
  }
  return all;
}

/// The result takes the place of `branch`.
Var ChunkedCrossAttention::add_gated(const Pass& pass, const Tensor& gate, const Var& branch,
                                     const Var& residual) const {
  backend_.run(
      ChannelScale{.x = branch.value, .gain = gate, .addend = residual.value, .out = branch.value});
  Var y = pass.tape->track(branch.value);
  pass.tape->record(
      [this, gate, branch_grad = branch.grad, residual_grad = residual.grad, y_grad = y.grad] {
        const Tensor grad = y_grad.take();
        const Tensor scaled = backend_.empty_like(grad);
        backend_.run(ChannelScale{.x = grad, .gain = gate, .out = scaled});
        residual_grad.add(backend_, grad);
        branch_grad.add(backend_, scaled);
      });
  return y;
}

}  // namespace bevatron
