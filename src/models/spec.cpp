#include "models/spec.h"

#include "models/vision/tensors.h"

namespace bevatron {
namespace {

int64_t encoder_layers(const ModelSpec& config) {
  const bool reached = config.layers > first_cross_attention_layer(config.layers);
  return config.retro && reached ? config.retro->encoder_layers : 0;
}

/// For each token of a layer that attends to `keys` tokens.
int64_t layer_multiplications(const ModelSpec& config, int64_t keys) {
  const int64_t query_width = config.heads * config.head_size;
  const int64_t attention = 2 * (query_width + config.kv_groups * config.head_size);
  const int64_t mlp = (is_gated(config.activation) ? 3 : 2) * config.ffn_hidden;
  return config.hidden * (attention + mlp) + 2 * keys * query_width;
}

/// Of the encoder and all cross-attention, for each token of the decoder.
int64_t retro_multiplications(const ModelSpec& config, const RetroConfig& retro) {
  const int64_t query_width = config.heads * config.head_size;
  const int64_t encoded = retro.neighbours * retro.retrieved_chunks;
  const int64_t projections = 2 * config.hidden * query_width * (1 + encoded);
  const int64_t cross_attention = projections + 2 * retro.tokens_per_chunk() * query_width;
  int64_t count = cross_attention;  // The encoder's, which has the same size.
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (has_cross_attention(layer, config.layers)) count += cross_attention;
  }
  return count +
         encoded * retro.encoder_layers * layer_multiplications(config, retro.neighbour_length());
}

}  // namespace

bool lacks_part_of(const ModelSpec& model, std::string_view name) {
  if (is_retro_tensor(name)) return !model.retro;
  if (name.starts_with(kTowerPrefix)) return !model.vision;
  return name.starts_with(kProjectorPrefix) && !(model.vision && model.vision->has_projector());
}

bool has_more_parts(const ModelSpec& model, const ModelSpec& other) {
  return (model.vision && lacks_part_of(other, kProjectorPrefix)) || (model.retro && !other.retro);
}

bool reads_neighbours(const ModelSpec& config) {
  return encoder_layers(config) > 0 && config.retro && config.retro->attention_gate != 0;
}

std::vector<LogicalTensor> logical_tensors(const ModelSpec& config) {
  std::vector<LogicalTensor> tensors;
  const auto add = [&](const std::string& name, Shape shape, bool bias) {
    tensors.push_back({name + ".weight", shape});
    if (bias) tensors.push_back({name + ".bias", {shape.rows}});
  };
  const int64_t hidden = config.hidden;
  const int64_t query_width = config.heads * config.head_size;
  const int64_t kv_width = config.kv_groups * config.head_size;
  const bool norm_bias = config.norm.kind == NormKind::layer;

  const auto add_layer = [&](const std::string& layer, bool cross_attention) {
    add(layer + "attention_norm", {hidden}, norm_bias);
    add(layer + "attention.query", {query_width, hidden}, config.qkv_bias);
    add(layer + "attention.key", {kv_width, hidden}, config.qkv_bias);
    add(layer + "attention.value", {kv_width, hidden}, config.qkv_bias);
    add(layer + "attention.output", {hidden, query_width}, config.linear_bias);
    if (cross_attention) {
      add(layer + "cross_attention_norm", {hidden}, norm_bias);
      for (const char* input : {"query", "key", "value"}) {
        add(layer + "cross_attention." + input, {query_width, hidden}, config.linear_bias);
      }
      add(layer + "cross_attention.output", {hidden, query_width}, config.linear_bias);
    }
    add(layer + "mlp_norm", {hidden}, norm_bias);
    if (is_gated(config.activation)) {
      add(layer + "mlp.gate", {config.ffn_hidden, hidden}, config.linear_bias);
    }
    add(layer + "mlp.up", {config.ffn_hidden, hidden}, config.linear_bias);
    add(layer + "mlp.down", {hidden, config.ffn_hidden}, config.linear_bias);
  };

  add("embedding.words", {config.vocab_size, hidden}, false);
  if (config.positions == PositionKind::learned) {
    add("embedding.positions", {config.max_positions, hidden}, false);
  }
  for (int64_t index = 0; index < config.layers; ++index) {
    add_layer(fmt::format("layers.{}.", index),
              config.retro && has_cross_attention(index, config.layers));
  }
  for (int64_t index = 0; index < encoder_layers(config); ++index) {
    add_layer(fmt::format("{}{}.", kEncoderLayers, index), index == 0);
  }
  add("final_norm", {hidden}, norm_bias);
  if (!config.tied_output) add("output", {config.vocab_size, hidden}, false);
  if (config.vision) {
    for (LogicalTensor& tensor : vision_tensors(*config.vision, hidden)) {
      tensors.push_back(std::move(tensor));
    }
  }
  return tensors;
}

int64_t parameter_count(const ModelSpec& config) {
  int64_t count = 0;
  for (const LogicalTensor& tensor : logical_tensors(config)) count += tensor.shape.count();
  return count;
}

double flops_per_sample(const ModelSpec& config, int64_t seq_length) {
  int64_t multiplications =
      config.layers * layer_multiplications(config, seq_length) + config.hidden * config.vocab_size;
  if (config.retro && reads_neighbours(config)) {
    multiplications += retro_multiplications(config, *config.retro);
  }
  return 6.0 * static_cast<double>(multiplications) * static_cast<double>(seq_length);
}

}  // namespace bevatron
