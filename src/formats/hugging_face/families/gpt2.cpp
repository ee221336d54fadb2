#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/family.h"
#include "formats/hugging_face/layer_keys.h"

namespace bevatron::hugging_face {
namespace {

ModelSpec read_gpt2(const JsonField& config) {
  expect_flag(config, "scale_attn_weights", true);
  expect_flag(config, "scale_attn_by_inverse_layer_idx", false);
  expect_flag(config, "add_cross_attention", false);
  ModelSpec model;
  model.layers = size(config, "num_hidden_layers", size(config, "n_layer", 12));
  model.hidden = size(config, "hidden_size", size(config, "n_embd", 768));
  model.ffn_hidden = size(config, "n_inner", 4 * model.hidden);
  model.heads = model.kv_groups = size(config, "num_attention_heads", size(config, "n_head", 12));
  model.head_size = model.hidden / model.heads;
  model.vocab_size = size(config, "vocab_size", 50257);
  model.max_positions = size(config, "max_position_embeddings", size(config, "n_positions", 1024));
  model.norm.epsilon = positive(config, "layer_norm_epsilon", 1e-5);
  model.activation = read_activation_key(config, "activation_function", Activation::gelu_tanh);
  model.tied_output = config.get("tie_word_embeddings", true);
  model.hidden_dropout = dropout(config, "resid_pdrop", 0.1);
  model.attention_dropout = dropout(config, "attn_pdrop", 0.1);
  model.embedding_dropout = dropout(config, "embd_pdrop", 0.1);
  return model;
}

void fit_gpt2(ModelSpec& model) {
  need(model.norm.kind == NormKind::layer, "RMSNorm");
  need(model.positions != PositionKind::rotary, "LayerNorm with rotary positions");
  need(!is_gated(model.activation), "LayerNorm with a gated MLP");
  need(model.heads * model.head_size == model.hidden,
       "LayerNorm with heads that do not add up to the hidden size");
  need(model.attention_window == 0, "LayerNorm with a sliding window");
  model.positions = PositionKind::learned;
  model.kv_groups = model.heads;
  model.rotary = {};
}

void write_gpt2(const ModelSpec& model, OrderedJson& config) {
  const char* activation = model.activation == Activation::gelu_tanh
                               ? "gelu_new"
                               : activation_key_value(model.activation);
  config.update({{"n_layer", model.layers},
                 {"n_embd", model.hidden},
                 {"n_inner", model.ffn_hidden},
                 {"n_head", model.heads},
                 {"n_positions", model.max_positions},
                 {"activation_function", activation},
                 {"layer_norm_epsilon", model.norm.epsilon},
                 {"embd_pdrop", model.embedding_dropout.value_or(model.hidden_dropout)},
                 {"resid_pdrop", model.hidden_dropout},
                 {"attn_pdrop", model.attention_dropout}});
}

}  // namespace

Family gpt2() {
  return {.model_type = "gpt2",
          .class_name = "GPT2LMHeadModel",
          .body_prefix = "transformer.",
          .layer_prefix = "h.",
          .transposes_layers = true,
          .names = {{"embedding.words", "wte"},
                    {"embedding.positions", "wpe"},
                    {"attention_norm", "ln_1"},
                    {"attention.query", "attn.c_attn"},
                    {"attention.key", "attn.c_attn"},
                    {"attention.value", "attn.c_attn"},
                    {"attention.output", "attn.c_proj"},
                    {"mlp_norm", "ln_2"},
                    {"mlp.up", "mlp.c_fc"},
                    {"mlp.down", "mlp.c_proj"},
                    {"final_norm", "ln_f"}},
          .read = read_gpt2,
          .suits = [](const ModelSpec& model) { return model.norm.kind == NormKind::layer; },
          .fit = fit_gpt2,
          .write = write_gpt2};
}

}  // namespace bevatron::hugging_face
