#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/families/gemma.h"

namespace bevatron::hugging_face {

void read_gemma(const JsonField& config, int64_t period, ModelSpec& model) {
  model.norm.zero_centered = true;
  model.norm_placement = NormPlacement::both;
  model.embedding_multiplier = std::sqrt(static_cast<double>(model.hidden));
  model.attention_scale = std::pow(positive(config, "query_pre_attn_scalar", 256), -0.5);
  read_attention_bias(config, model);
  read_layer_types(config, window_size(config, 4096), LayerSet::every(model.layers, period), model);
}

void write_gemma(const ModelSpec& model, OrderedJson& config) {
  const double scalar = model.attention_scale ? std::pow(*model.attention_scale, -2)
                                              : static_cast<double>(model.head_size);
  config["query_pre_attn_scalar"] = std::lround(std::clamp(scalar, 1.0, 1e9));
  config["final_logit_softcapping"] = number_or_null(model.logit_soft_cap);
  write_attention_bias(model, config);
  write_layer_types(model, config);
  if (model.attention_window == 0) config["sliding_window"] = 4096;  // Null is not accepted.
}

Family gemma2() {
  const auto read = [](const JsonField& config, ModelSpec& model) {
    read_gemma(config, 2, model);
    model.attention_soft_cap = positive_or_null(config, "attn_logit_softcapping", 50);
    model.logit_soft_cap = positive_or_null(config, "final_logit_softcapping", 30);
  };
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    write_gemma(model, config);
    config["attn_logit_softcapping"] = number_or_null(model.attention_soft_cap);
  };
  Family family = llama_like("gemma2", "Gemma2ForCausalLM", kGemmaDefaults, {read, write});
  name_output_norms(family);
  family.heads_divide_hidden = true;
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && model.norm_placement == NormPlacement::both &&
           !model.qk_norm;
  };
  return family;
}

}  // namespace bevatron::hugging_face
