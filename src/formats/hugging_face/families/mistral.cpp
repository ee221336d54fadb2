#include <nlohmann/json.hpp>

#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

Family mistral() {
  Family family = llama_like("mistral", "MistralForCausalLM");
  family.read = [](const JsonField& config, bool nested) {
    ModelSpec model = read_llama_like(config, {14336, 8, 32000, 131072}, nested);
    model.attention_window = read_window(config, model.layers, 0);
    return model;
  };
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && !model.linear_bias &&
           (model.attention_window > 0 || model.hidden % model.heads != 0);
  };
  family.fit = [](ModelSpec& model) {
    fit_llama_like(model);
    need(!model.linear_bias && !model.qkv_bias, "biases");
  };
  family.write = [](const ModelSpec& model, OrderedJson& config) {
    write_llama_like(model, config);
    write_window(model, config);
  };
  return family;
}

}  // namespace bevatron::hugging_face
