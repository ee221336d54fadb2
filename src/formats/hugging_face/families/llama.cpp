#include <nlohmann/json.hpp>

#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

Family llama() {
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.linear_bias = config.get("mlp_bias", false);
    read_attention_bias(config, model);
  };
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    write_attention_bias(model, config);
    config["mlp_bias"] = model.linear_bias;
  };
  Family family = llama_like("llama", "LlamaForCausalLM", {}, {read, write});
  family.heads_divide_hidden = true;
  family.suits = [](const ModelSpec& model) { return model.norm.kind == NormKind::rms; };
  return family;
}

}  // namespace bevatron::hugging_face
