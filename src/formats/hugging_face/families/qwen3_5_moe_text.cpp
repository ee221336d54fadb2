#include <nlohmann/json.hpp>

#include "formats/hugging_face/expert_keys.h"
#include "formats/hugging_face/families/qwen3_5.h"

namespace bevatron::hugging_face {

Family qwen3_5_moe_text() {
  const LlamaDefaults defaults{.layers = 40,
                               .hidden = 2048,
                               .ffn_hidden = 512,
                               .heads = 16,
                               .kv_groups = 2,
                               .head_size = 256,
                               .vocab_size = 248320,
                               .max_positions = 32768,
                               .rotary = {.percent = 0.25}};
  const ExpertKeys keys{.count_key = "num_experts", .count = 256, .chosen = 8, .width = 512};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    read_qwen3_5(config, model);
    model.ffn_hidden = model.mixture.width;
    // Published files have this key, which other programs follow and transformers does not read.
    if (const auto dense = config.find("mlp_only_layers"); dense && !dense->items().empty()) {
      dense->refuse("every layer of this architecture has experts");
    }
  };
  Family family = mixture_like("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", defaults, keys,
                               {read, write_qwen3_5});
  add_qwen3_5_mixers(family);
  name_experts(family, /*usually_fused=*/true);
  add_gated_shared_expert(family, 512);
  family.suits = [](const ModelSpec& model) {
    return model.has_experts() && has_qwen3_5_mixers(model);
  };
  return family;
}

}  // namespace bevatron::hugging_face
