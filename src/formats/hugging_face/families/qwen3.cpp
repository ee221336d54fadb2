#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

Family qwen3() {
  Family family = llama_like("qwen3", "Qwen3ForCausalLM");
  family.names.push_back({"attention.query_norm", "self_attn.q_norm"});
  family.names.push_back({"attention.key_norm", "self_attn.k_norm"});
  family.read = [](const JsonField& config, bool nested) {
    expect_flag(config, "attention_bias", false);
    ModelSpec model = read_llama_like(config, {22016, 32, 151936, 32768, 128}, nested);
    model.qk_norm = true;
    model.attention_window = read_optional_window(config, model.layers);
    return model;
  };
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && model.qk_norm;
  };
  family.fit = [](ModelSpec& model) {
    fit_llama_like(model);
    need(!model.linear_bias && !model.qkv_bias, "biases with --qk-layernorm");
  };
  family.write = [](const ModelSpec& model, OrderedJson& config) {
    write_llama_like(model, config);
    write_optional_window(model, config);
  };
  return family;
}

}  // namespace bevatron::hugging_face
