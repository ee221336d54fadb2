#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/families/gemma.h"

namespace bevatron::hugging_face {

Family gemma3_text() {
  LlamaDefaults defaults = kGemmaDefaults;
  defaults.vocab_size = 262208;
  defaults.max_positions = 131072;
  defaults.rotary = {.base = 1e6, .window_base = 1e4, .window_base_key = "rope_local_base_freq"};
  // The class has attn_logit_softcapping too, but its attention does not apply it.
  const auto read = [](const JsonField& config, ModelSpec& model) {
    read_gemma(config, size(config, "sliding_window_pattern", 6), model);
    model.qk_norm = true;
    model.logit_soft_cap = positive_or_null(config, "final_logit_softcapping", {});
  };
  Family family = llama_like("gemma3_text", "Gemma3ForCausalLM", defaults, {read, write_gemma});
  name_output_norms(family);
  name_query_key_norms(family);
  family.heads_divide_hidden = true;
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && model.norm_placement == NormPlacement::both &&
           model.qk_norm;
  };
  return family;
}

}  // namespace bevatron::hugging_face
