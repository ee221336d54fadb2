#include <nlohmann/json.hpp>

#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

Family olmo2() {
  const LlamaDefaults defaults{.vocab_size = 50304, .norm_epsilon = 1e-5, .padding_id = 1};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.norm_placement = NormPlacement::after;
    model.wide_qk_norm = true;
    read_attention_bias(config, model);
  };
  Family family = llama_like("olmo2", "Olmo2ForCausalLM", defaults, {read, write_attention_bias});
  name_output_norms(family);
  name_query_key_norms(family);
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && model.norm_placement == NormPlacement::after;
  };
  return family;
}

}  // namespace bevatron::hugging_face
