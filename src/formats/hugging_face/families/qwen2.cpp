#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

Family qwen2() {
  Family family = llama_like("qwen2", "Qwen2ForCausalLM");
  family.read = [](const JsonField& config, bool nested) {
    ModelSpec model = read_llama_like(config, {22016, 32, 151936, 32768}, nested);
    model.qkv_bias = true;
    model.attention_window = read_optional_window(config, model.layers);
    return model;
  };
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && model.qkv_bias && !model.linear_bias;
  };
  family.fit = [](ModelSpec& model) {
    fit_llama_like(model);
    need(!model.linear_bias, "biases in its MLP");
    model.qkv_bias = true;
  };
  family.write = [](const ModelSpec& model, OrderedJson& config) {
    write_llama_like(model, config);
    write_optional_window(model, config);
  };
  return family;
}

}  // namespace bevatron::hugging_face
