#include <nlohmann/json.hpp>

#include "formats/hugging_face/expert_keys.h"

namespace bevatron::hugging_face {

Family qwen2_moe() {
  const LlamaDefaults defaults{.layers = 24,
                               .hidden = 2048,
                               .ffn_hidden = 5632,
                               .heads = 16,
                               .kv_groups = 16,
                               .vocab_size = 151936,
                               .max_positions = 32768};
  const ExpertKeys keys{
      .count_key = "num_experts", .count = 60, .chosen = 4, .width = 1408, .normalizes = false};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.qkv_bias = config.get("qkv_bias", true);
    read_sparse_layers(config, model);
    const auto end = config.get<int64_t>("max_window_layers", 28);
    const auto is_full = [&](int64_t layer) { return layer % 2 == 1 || layer >= end; };
    read_layer_types(config,
                     config.get("use_sliding_window", false) ? window_size(config, 4096) : 0,
                     LayerSet::where(model.layers, is_full), model);
  };
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    config["qkv_bias"] = model.qkv_bias;
    write_sparse_layers(model, config);
    write_layer_types(model, config);
    config["use_sliding_window"] = model.attention_window > 0;
  };
  Family family = mixture_like("qwen2_moe", "Qwen2MoeForCausalLM", defaults, keys, {read, write});
  name_experts(family);
  add_gated_shared_expert(family, 5632);
  family.suits = [](const ModelSpec& model) {
    return model.has_experts() &&
           (model.qkv_bias || model.mixture.shared_width > 0 || !model.mixture.router.normalizes ||
            model.expert_layers.size() < model.layers || !model.layers_without_window.empty());
  };
  return family;
}

}  // namespace bevatron::hugging_face
