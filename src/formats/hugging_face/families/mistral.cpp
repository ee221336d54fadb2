#include <nlohmann/json.hpp>

#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

Family mistral() {
  const LlamaDefaults defaults{.ffn_hidden = 14336, .kv_groups = 8, .max_positions = 131072};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    read_layer_types(config, window_size(config, 4096), {}, model);
  };
  // With layer_types, transformers' AutoModel takes the folder for Ministral's.
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    (model.layers_without_window.empty() ? write_window_size : write_layer_types)(model, config);
  };
  Family family = llama_like("mistral", "MistralForCausalLM", defaults, {read, write});
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && model.layers_without_window.empty() &&
           (model.attention_window > 0 || model.hidden % model.heads != 0);
  };
  return family;
}

}  // namespace bevatron::hugging_face
