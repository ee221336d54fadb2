#include "formats/hugging_face/families/granite.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"

namespace bevatron::hugging_face {

void read_granite(const JsonField& config, ModelSpec& model) {
  read_attention_bias(config, model);
  model.attention_scale = positive(config, "attention_multiplier", 1);
  model.embedding_multiplier = positive(config, "embedding_multiplier", 1);
  model.residual_multiplier = positive(config, "residual_multiplier", 1);
  model.logit_multiplier = 1 / positive(config, "logits_scaling", 1);
}

void write_granite(const ModelSpec& model, OrderedJson& config) {
  write_attention_bias(model, config);
  config["attention_multiplier"] =
      model.attention_scale.value_or(std::pow(static_cast<double>(model.head_size), -0.5));
  config["embedding_multiplier"] = model.embedding_multiplier.value_or(1);
  config["residual_multiplier"] = model.residual_multiplier.value_or(1);
  config["logits_scaling"] = 1 / model.logit_multiplier.value_or(1);
}

bool has_multipliers(const ModelSpec& model) {
  return model.attention_scale || model.embedding_multiplier || model.residual_multiplier ||
         model.logit_multiplier;
}

Family granite() {
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.linear_bias = config.get("mlp_bias", false);
    read_granite(config, model);
  };
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    config["mlp_bias"] = model.linear_bias;
    write_granite(model, config);
  };
  Family family = llama_like("granite", "GraniteForCausalLM", {}, {read, write});
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && has_multipliers(model);
  };
  return family;
}

}  // namespace bevatron::hugging_face
