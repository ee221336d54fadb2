#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/family.h"
#include "formats/hugging_face/layer_keys.h"
#include "formats/hugging_face/rotary_keys.h"

namespace bevatron::hugging_face {

namespace {

constexpr RotaryKeys kNeoxRotary{
    .base_key = "rotary_emb_base", .percent_key = "rotary_pct", .percent = 0.25};

ModelSpec read_neox(const JsonField& config) {
  ModelSpec model{.layers = size(config, "num_hidden_layers", 44),
                  .hidden = size(config, "hidden_size", 6144),
                  .ffn_hidden = size(config, "intermediate_size", 24576),
                  .heads = size(config, "num_attention_heads", 64),
                  .vocab_size = size(config, "vocab_size", 50432),
                  .max_positions = size(config, "max_position_embeddings", 2048),
                  .positions = PositionKind::rotary,
                  .norm = {NormKind::layer, positive(config, "layer_norm_eps", 1e-5)},
                  .activation = read_activation_key(config, "hidden_act", Activation::gelu_erf),
                  .tied_output = config.get("tie_word_embeddings", false),
                  .parallel_branches = config.get("use_parallel_residual", true),
                  .hidden_dropout = dropout(config, "hidden_dropout", 0),
                  .attention_dropout = dropout(config, "attention_dropout", 0)};
  model.kv_groups = model.heads;
  model.head_size = model.hidden / model.heads;
  if (size(config, "head_dim", model.head_size) != model.head_size) {
    config["head_dim"].refuse("this architecture divides the hidden size among the heads");
  }
  read_attention_bias(config, model, true);
  read_rotary_keys(config, kNeoxRotary, model);
  return model;
}

void fit_neox(ModelSpec& model) {
  need(model.norm.kind == NormKind::layer, "RMSNorm");
  need(model.positions == PositionKind::rotary, "--parallel-residual without rotary positions");
  need(!model.vision, "LayerNorm with rotary positions and a vision tower");
  need(!is_gated(model.activation), "LayerNorm with a gated MLP");
  need(!model.rotary.interleaved, "LayerNorm with --rotary-interleaved");
  need(model.kv_groups == model.heads,
       "LayerNorm with rotary positions and shared key-value heads");
  need(model.heads * model.head_size == model.hidden,
       "LayerNorm with heads that do not add up to the hidden size");
  fit_rotary(kNeoxRotary, model);
}

void write_neox(const ModelSpec& model, OrderedJson& config) {
  config.update({{"num_hidden_layers", model.layers},
                 {"hidden_size", model.hidden},
                 {"intermediate_size", model.ffn_hidden},
                 {"num_attention_heads", model.heads},
                 {"hidden_act", activation_key_value(model.activation)},
                 {"layer_norm_eps", model.norm.epsilon},
                 {"use_parallel_residual", model.parallel_branches},
                 {"hidden_dropout", model.hidden_dropout},
                 {"attention_dropout", model.attention_dropout}});
  write_attention_bias(model, config);
  write_rotary_keys(model, kNeoxRotary, config);
}

}  // namespace

Family gpt_neox() {
  return {.model_type = "gpt_neox",
          .class_name = "GPTNeoXForCausalLM",
          .body_prefix = "gpt_neox.",
          .layer_prefix = "layers.",
          .output_name = "embed_out.weight",
          .names = {{"embedding.words", "embed_in"},
                    {"attention_norm", "input_layernorm"},
                    {"attention.query", "attention.query_key_value", Family::Form::by_head},
                    {"attention.key", "attention.query_key_value", Family::Form::by_head},
                    {"attention.value", "attention.query_key_value", Family::Form::by_head},
                    {"attention.output", "attention.dense"},
                    {"mlp_norm", "post_attention_layernorm"},
                    {"mlp.up", "mlp.dense_h_to_4h"},
                    {"mlp.down", "mlp.dense_4h_to_h"},
                    {"final_norm", "final_layer_norm"}},
          .read = read_neox,
          .suits =
              [](const ModelSpec& model) {
                return model.norm.kind == NormKind::layer &&
                       model.positions == PositionKind::rotary;
              },
          .fit = fit_neox,
          .write = write_neox};
}

}  // namespace bevatron::hugging_face
