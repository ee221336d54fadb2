#include "models/retro/neighbour_encoder.h"

#include <limits>

namespace bevatron {
namespace {

std::string layer_prefix(int64_t layer) { return fmt::format("{}{}.", kEncoderLayers, layer); }

/// Cross-attention drops its weights at the decoder's rate even here, as in Megatron.
AttentionConfig chunk_attention_config(const ModelSpec& config, const RetroConfig& retro,
                                       bool recompute_attention) {
  AttentionConfig attention = cross_attention_config(config, recompute_attention);
  attention.output_dropout = retro.encoder_hidden_dropout;
  return attention;
}

}  // namespace

AttentionConfig cross_attention_config(const ModelSpec& config, bool recompute_attention) {
  AttentionConfig attention = layer_spec(config, 0).attention;
  attention.recompute_core = recompute_attention;
  attention.qkv_bias = config.linear_bias;
  return attention;
}

Tensor even_offsets(Backend& backend, int64_t count, int64_t length) {
  require(count * length <= std::numeric_limits<int32_t>::max(), "offsets fit 32 bits");
  std::vector<int32_t> offsets(count + 1);
  for (int64_t i = 0; i <= count; ++i) offsets[i] = static_cast<int32_t>(i * length);
  return upload(backend, offsets);
}

NeighbourEncoder::NeighbourEncoder(const LayerContext& context, const ModelSpec& config,
                                   const Embedding& embedding, bool recompute_attention)
    : backend_(context.backend),
      retro_(config.retro.value()),
      embedding_(embedding),
      cross_attention_norm_(context, layer_prefix(0) + "cross_attention_norm", config.hidden,
                            config.norm),
      cross_attention_(context, layer_prefix(0) + "cross_attention.",
                       chunk_attention_config(config, retro_, recompute_attention)) {
  ModelSpec encoder = config;
  encoder.hidden_dropout = retro_.encoder_hidden_dropout;
  encoder.attention_dropout = retro_.encoder_attention_dropout;
  LayerSpec spec = layer_spec(encoder, 0);
  spec.attention.recompute_core = recompute_attention;
  spec.attention.causal = false;
  spec.attention.window = 0;
  for (int64_t layer = 0; layer < retro_.encoder_layers; ++layer) {
    blocks_.emplace_back(context, layer_prefix(layer), spec);
  }
}

Var NeighbourEncoder::operator()(const Pass& decoder, const ChunkPlan& plan,
                                 const Var& chunk_states) const {
  const int64_t length = retro_.neighbour_length();
  const int64_t chunks = std::ssize(plan.neighbour_tokens) / retro_.tokens_per_chunk();
  std::vector<int32_t> positions(plan.neighbour_tokens.size());
  for (size_t i = 0; i < positions.size(); ++i) positions[i] = static_cast<int32_t>(i % length);
  const Pass pass{.tape = decoder.tape,
                  .training = decoder.training,
                  .positions = upload(backend_, positions),
                  .token_keys = upload(backend_, plan.neighbour_keys),
                  .segment_offsets = even_offsets(backend_, chunks * retro_.neighbours, length),
                  .fp8 = decoder.fp8};
  // A chunk's neighbours form one segment here, so its keys and values are computed only once.
  Pass by_chunk = pass;
  by_chunk.segment_offsets = even_offsets(backend_, chunks, retro_.tokens_per_chunk());

  const auto read_chunk = [&](const Var& h) {
    const Var key_value = cross_attention_.keys_and_values(pass, chunk_states);
    return h + cross_attention_(by_chunk, cross_attention_norm_(pass, h), key_value,
                                even_offsets(backend_, chunks, plan.chunk_length));
  };
  Var x = embedding_(pass, plan.neighbour_tokens);
  x = blocks_.front()(pass, std::move(x), read_chunk);
  for (size_t layer = 1; layer < blocks_.size(); ++layer) x = blocks_[layer](pass, x);
  return x;
}

}  // namespace bevatron
