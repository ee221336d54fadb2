#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/llama_like.h"

namespace bevatron::hugging_face {

Family phi3() {
  const LlamaDefaults defaults{.hidden = 3072,
                               .ffn_hidden = 8192,
                               .vocab_size = 32064,
                               .max_positions = 4096,
                               .norm_epsilon = 1e-5,
                               .padding_id = 32000,
                               .rotary = {.percent = 1, .as_in_phi3 = true}};
  const auto read = [](const JsonField& config, ModelSpec& model) {
    model.attention_window = window_size(config, 0);
    model.hidden_dropout = dropout(config, "resid_pdrop", 0);
    model.embedding_dropout = 0;  // The class has embd_pdrop, but does not apply it.
  };
  const auto write = [](const ModelSpec& model, OrderedJson& config) {
    write_window_size(model, config);
    config["resid_pdrop"] = model.hidden_dropout;
  };
  Family family = llama_like("phi3", "Phi3ForCausalLM", defaults, {read, write});
  for (const char* ours : {"attention.query", "attention.key", "attention.value"}) {
    family.name({ours, "self_attn.qkv_proj"});
  }
  for (const char* ours : {"mlp.gate", "mlp.up"}) family.name({ours, "mlp.gate_up_proj"});
  family.suits = [](const ModelSpec& model) {
    return model.norm.kind == NormKind::rms && model.rotary.percent != 1;
  };
  return family;
}

}  // namespace bevatron::hugging_face
