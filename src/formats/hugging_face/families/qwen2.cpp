#include <nlohmann/json.hpp>

#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

Family qwen2() {
  const LlamaDefaults defaults{
      .ffn_hidden = 22016, .kv_groups = 32, .vocab_size = 151936, .max_positions = 32768};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.qkv_bias = true;
    read_optional_window(config, model);
  };
  Family family = llama_like("qwen2", "Qwen2ForCausalLM", defaults, {read, write_optional_window});
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && model.qkv_bias && !model.linear_bias;
  };
  return family;
}

}  // namespace bevatron::hugging_face
