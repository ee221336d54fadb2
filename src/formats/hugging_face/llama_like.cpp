#include "formats/hugging_face/llama_like.h"

#include <nlohmann/json.hpp>

#include "checkpoint/settings.h"
#include "formats/hugging_face/config_fields.h"

namespace bevatron::hugging_face {
namespace {

void read_sizes(const JsonField& config, const LlamaDefaults& defaults, ModelSpec& model) {
  const auto layers = config.find("num_hidden_layers");
  model.layers = layers ? layers->integer_in(1, kMaxStoredLayers) : defaults.layers;
  model.hidden = size(config, "hidden_size", defaults.hidden);
  model.ffn_hidden = size(config, "intermediate_size", defaults.ffn_hidden);
  model.heads = size(config, "num_attention_heads", defaults.heads);
  // Null, unlike an absent key, means as many as there are heads in every family.
  const bool as_heads = defaults.kv_groups == 0 || config.has("num_key_value_heads");
  model.kv_groups =
      size(config, "num_key_value_heads", as_heads ? model.heads : defaults.kv_groups);
  model.head_size = size(config, defaults.head_size_key,
                         defaults.head_size > 0 ? defaults.head_size : model.hidden / model.heads);
  model.vocab_size = size(config, "vocab_size", defaults.vocab_size);
  model.max_positions = size(config, "max_position_embeddings", defaults.max_positions);
}

/// The embedding's padding_idx, which counts from the end if it is negative.
std::optional<int64_t> read_padding_id(const JsonField& config, std::optional<int64_t> id,
                                       int64_t vocab_size) {
  if (config.has("pad_token_id")) {
    const auto field = config.find("pad_token_id");
    id = field && !field->is_list() ? std::optional(field->as<int64_t>()) : std::nullopt;
  }
  if (!id || *id < -vocab_size || *id >= vocab_size) return std::nullopt;
  return *id < 0 ? *id + vocab_size : *id;
}

ModelSpec read_llama_keys(const JsonField& config, const LlamaDefaults& defaults) {
  ModelSpec model{.positions = PositionKind::rotary,
                  .norm = {NormKind::rms, positive(config, "rms_norm_eps", defaults.norm_epsilon)},
                  .activation = gated(
                      read_activation_key(config, defaults.activation_key, defaults.activation)),
                  .linear_bias = false,
                  .qkv_bias = false,
                  .tied_output = config.get("tie_word_embeddings", defaults.tied_output),
                  .hidden_dropout = 0,
                  .attention_dropout = dropout(config, "attention_dropout", 0)};
  read_sizes(config, defaults, model);
  read_rotary_keys(config, defaults.rotary, model);
  model.untrained_id = read_padding_id(config, defaults.padding_id, model.vocab_size);
  return model;
}

void write_llama_keys(const ModelSpec& model, const LlamaDefaults& defaults, OrderedJson& config) {
  config.update({{"num_hidden_layers", model.layers},
                 {"hidden_size", model.hidden},
                 {"intermediate_size", model.ffn_hidden},
                 {"num_attention_heads", model.heads},
                 {"num_key_value_heads", model.kv_groups},
                 {defaults.head_size_key, model.rotary_head_size()},
                 {defaults.activation_key, activation_key_value(model.activation)},
                 {"rms_norm_eps", model.norm.epsilon},
                 {"attention_dropout", model.attention_dropout}});
  write_rotary_keys(model, defaults.rotary, config);
}

}  // namespace

Family llama_like(std::string_view model_type, std::string_view class_name,
                  const LlamaDefaults& defaults, const OwnKeys& own) {
  Family family{.model_type = model_type,
                .class_name = class_name,
                .body_prefix = "model.",
                .layer_prefix = "layers.",
                .names = {{"embedding.words", "embed_tokens"},
                          {"attention_norm", "input_layernorm"},
                          {"attention.query", "self_attn.q_proj"},
                          {"attention.key", "self_attn.k_proj"},
                          {"attention.value", "self_attn.v_proj"},
                          {"attention.output", "self_attn.o_proj"},
                          {"mlp_norm", "post_attention_layernorm"},
                          {"mlp.gate", "mlp.gate_proj"},
                          {"mlp.up", "mlp.up_proj"},
                          {"mlp.down", "mlp.down_proj"},
                          {"final_norm", "norm"}}};
  family.read = [defaults, own](const JsonField& config) {
    ModelSpec model = read_llama_keys(config, defaults);
    own.read(config, model);
    return model;
  };
  family.fit = [defaults](ModelSpec& model) {
    need(model.norm.kind == NormKind::rms, "LayerNorm");
    need(model.positions == PositionKind::rotary, "RMSNorm without rotary positions");
    need(is_gated(model.activation),
         fmt::format("RMSNorm with {}", setting_name(model.activation)));
    fit_rotary(defaults.rotary, model);
  };
  family.write = [defaults, own](const ModelSpec& model, OrderedJson& config) {
    write_llama_keys(model, defaults, config);
    own.write(model, config);
  };
  return family;
}

void name_query_key_norms(Family& family) {
  family.name({"attention.query_norm", "self_attn.q_norm"});
  family.name({"attention.key_norm", "self_attn.k_norm"});
}

void name_output_norms(Family& family) {
  family.name({"attention_output_norm", "post_attention_layernorm"});
  family.name({"mlp_norm", "pre_feedforward_layernorm"});
  family.name({"mlp_output_norm", "post_feedforward_layernorm"});
}

}  // namespace bevatron::hugging_face
