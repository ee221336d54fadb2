#include <nlohmann/json.hpp>

#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

Family qwen3() {
  const LlamaDefaults defaults{.ffn_hidden = 22016,
                               .kv_groups = 32,
                               .head_size = 128,
                               .vocab_size = 151936,
                               .max_positions = 32768};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.qk_norm = true;
    read_attention_bias(config, model);
    read_optional_window(config, model);
  };
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    write_attention_bias(model, config);
    write_optional_window(model, config);
  };
  Family family = llama_like("qwen3", "Qwen3ForCausalLM", defaults, {read, write});
  name_query_key_norms(family);
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && model.qk_norm;
  };
  return family;
}

}  // namespace bevatron::hugging_face
