#include <nlohmann/json.hpp>

#include "formats/hugging_face/expert_keys.h"

namespace bevatron::hugging_face {

Family qwen3_moe() {
  const LlamaDefaults defaults{.layers = 24,
                               .hidden = 2048,
                               .ffn_hidden = 6144,
                               .kv_groups = 4,
                               .vocab_size = 151936,
                               .max_positions = 32768};
  const ExpertKeys keys{.count_key = "num_experts",
                        .count_alias = "num_local_experts",
                        .count = 128,
                        .chosen = 8,
                        .width = 768,
                        .normalizes = false};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.qk_norm = true;
    read_attention_bias(config, model);
    read_sparse_layers(config, model);
    if (config.get("use_sliding_window", false)) model.attention_window = window_size(config, 4096);
  };
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    write_attention_bias(model, config);
    write_sparse_layers(model, config);
    write_window_size(model, config);
    config["use_sliding_window"] = model.attention_window > 0;
  };
  Family family = mixture_like("qwen3_moe", "Qwen3MoeForCausalLM", defaults, keys, {read, write});
  name_query_key_norms(family);
  name_experts(family);
  family.suits = [](const ModelSpec& model) { return model.has_experts() && model.qk_norm; };
  return family;
}

}  // namespace bevatron::hugging_face
