#include "models/gpt/config.h"

namespace bevatron {

std::vector<LogicalTensor> gpt_tensors(const GptConfig& config) {
  std::vector<LogicalTensor> tensors;
  const auto add = [&](const std::string& name, Shape shape, bool bias) {
    tensors.push_back({name + ".weight", shape});
    if (bias) tensors.push_back({name + ".bias", {shape.rows}});
  };
  const int64_t hidden = config.hidden;
  const int64_t query_width = config.heads * config.head_size;
  const int64_t kv_width = config.kv_groups * config.head_size;
  const bool norm_bias = config.norm.kind == NormKind::layer;

  add("embedding.words", {config.vocab_size, hidden}, false);
  if (config.positions == PositionKind::learned) {
    add("embedding.positions", {config.max_positions, hidden}, false);
  }
  for (int64_t index = 0; index < config.layers; ++index) {
    const std::string layer = fmt::format("layers.{}.", index);
    add(layer + "attention_norm", {hidden}, norm_bias);
    add(layer + "attention.query", {query_width, hidden}, config.qkv_bias);
    add(layer + "attention.key", {kv_width, hidden}, config.qkv_bias);
    add(layer + "attention.value", {kv_width, hidden}, config.qkv_bias);
    add(layer + "attention.output", {hidden, query_width}, config.linear_bias);
    add(layer + "mlp_norm", {hidden}, norm_bias);
    if (is_gated(config.activation)) {
      add(layer + "mlp.gate", {config.ffn_hidden, hidden}, config.linear_bias);
    }
    add(layer + "mlp.up", {config.ffn_hidden, hidden}, config.linear_bias);
    add(layer + "mlp.down", {hidden, config.ffn_hidden}, config.linear_bias);
  }
  add("final_norm", {hidden}, norm_bias);
  if (!config.tied_output) add("output", {config.vocab_size, hidden}, false);
  return tensors;
}

int64_t parameter_count(const GptConfig& config) {
  int64_t count = 0;
  for (const LogicalTensor& tensor : gpt_tensors(config)) count += tensor.shape.count();
  return count;
}

double flops_per_sample(const GptConfig& config, int64_t seq_length) {
  const int64_t query_width = config.heads * config.head_size;
  const int64_t attention = 2 * (query_width + config.kv_groups * config.head_size);
  const int64_t mlp = (is_gated(config.activation) ? 3 : 2) * config.ffn_hidden;
  const int64_t layer = config.hidden * (attention + mlp) + 2 * seq_length * query_width;
  const int64_t multiplications = config.layers * layer + config.hidden * config.vocab_size;
  return 6.0 * static_cast<double>(multiplications) * static_cast<double>(seq_length);
}

}  // namespace bevatron
