#include <nlohmann/json.hpp>

#include "formats/hugging_face/expert_keys.h"

namespace bevatron::hugging_face {

Family olmoe() {
  const LlamaDefaults defaults{.layers = 16,
                               .hidden = 2048,
                               .ffn_hidden = 2048,
                               .heads = 16,
                               .vocab_size = 50304,
                               .max_positions = 4096,
                               .norm_epsilon = 1e-5,
                               .padding_id = 1};
  const ExpertKeys keys{.count_key = "num_experts",
                        .count_alias = "num_local_experts",
                        .count = 64,
                        .chosen = 8,
                        .normalizes = false,
                        .balancing_coefficient = 0.01};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.wide_qk_norm = true;
    read_attention_bias(config, model);
    if (const auto limit = config.find("clip_qkv")) {
      limit->refuse("clipping queries, keys and values is not supported; only null is");
    }
    if (model.head_size != model.hidden / model.heads) {
      config["head_dim"].refuse("this architecture divides the hidden size among the heads");
    }
  };
  Family family =
      mixture_like("olmoe", "OlmoeForCausalLM", defaults, keys, {read, write_attention_bias});
  name_query_key_norms(family);
  name_experts(family);
  family.fit = [fit = family.fit](ModelSpec& model) {
    need(model.heads * model.head_size == model.hidden,
         "heads that do not add up to the hidden size, unlike olmoe");
    fit(model);
  };
  family.suits = [](const ModelSpec& model) { return model.has_experts() && model.wide_qk_norm; };
  return family;
}

}  // namespace bevatron::hugging_face
