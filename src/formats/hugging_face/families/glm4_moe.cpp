#include <nlohmann/json.hpp>

#include "formats/hugging_face/expert_keys.h"

namespace bevatron::hugging_face {

Family glm4_moe() {
  const LlamaDefaults defaults{.layers = 46,
                               .ffn_hidden = 10944,
                               .heads = 96,
                               .kv_groups = 8,
                               .vocab_size = 151552,
                               .max_positions = 131072,
                               .norm_epsilon = 1e-5,
                               .rotary = {.percent = 0.5}};
  const ExpertKeys keys{.count_key = "n_routed_experts",
                        .count_alias = "num_local_experts",
                        .count = 128,
                        .chosen = 8,
                        .width = 1408,
                        .normalizes = true,
                        .balancing_coefficient = std::nullopt};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.qkv_bias = config.get("attention_bias", false);
    model.qk_norm = config.get("use_qk_norm", false);
  };
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    config["attention_bias"] = model.qkv_bias;
    config["use_qk_norm"] = model.qk_norm;
  };
  Family family = mixture_like("glm4_moe", "Glm4MoeForCausalLM", defaults, keys, {read, write});
  name_query_key_norms(family);
  name_experts(family);
  add_biased_router(family, {.dense_layers = 1});
  family.suits = [](const ModelSpec& model) {
    return model.has_experts() && model.mixture.router.score != RouterScore::softmax;
  };
  return family;
}

}  // namespace bevatron::hugging_face
