#include <nlohmann/json.hpp>

#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

Family llama() {
  Family family = llama_like("llama", "LlamaForCausalLM");
  family.read = [](const JsonField& config, bool nested) {
    ModelSpec model = read_llama_like(config, {11008, 0, 32000, 2048}, nested);
    model.linear_bias = model.qkv_bias = config.get("attention_bias", false);
    if (config.get("mlp_bias", false) != model.linear_bias) {
      config[model.linear_bias ? "attention_bias" : "mlp_bias"].refuse(
          "attention_bias and mlp_bias are supported only together");
    }
    return model;
  };
  family.suits = [](const ModelSpec& model) { return model.norm.kind == NormKind::rms; };
  family.fit = [](ModelSpec& model) {
    fit_llama_like(model);
    need(model.attention_window == 0 && model.hidden % model.heads == 0,
         "biases with a sliding window, or with heads that do not divide the hidden size");
    model.linear_bias = model.qkv_bias = model.linear_bias || model.qkv_bias;
  };
  family.write = [](const ModelSpec& model, OrderedJson& config) {
    write_llama_like(model, config);
    config["attention_bias"] = model.qkv_bias;
    config["mlp_bias"] = model.linear_bias;
  };
  return family;
}

}  // namespace bevatron::hugging_face
