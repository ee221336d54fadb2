#include <nlohmann/json.hpp>

#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

Family olmo3() {
  const LlamaDefaults defaults{.vocab_size = 50304,
                               .norm_epsilon = 1e-5,
                               .padding_id = 1,
                               .rotary = {.base = 5e5, .window_base = 5e5}};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.norm_placement = NormPlacement::after;
    model.wide_qk_norm = true;
    read_attention_bias(config, model);
    read_layer_types(config, window_size(config, 4096), LayerSet::every(model.layers, 4), model);
  };
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    write_attention_bias(model, config);
    write_layer_types(model, config);
    if (model.attention_window == 0) config["sliding_window"] = 4096;  // Null is not accepted.
  };
  Family family = llama_like("olmo3", "Olmo3ForCausalLM", defaults, {read, write});
  name_output_norms(family);
  name_query_key_norms(family);
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && model.norm_placement == NormPlacement::after &&
           model.attention_window > 0;
  };
  return family;
}

}  // namespace bevatron::hugging_face
