#include "formats/hugging_face/llama_like.h"

#include <nlohmann/json.hpp>

#include "checkpoint/settings.h"
#include "formats/hugging_face/config_fields.h"

namespace bevatron::hugging_face {
namespace {

RotaryConfig read_rotary(const JsonField& config, int64_t max_positions, bool nested) {
  const auto expect_whole_heads = [](const JsonField& fields) {
    if (fields.get("partial_rotary_factor", 1.0) == 1) return;
    fields["partial_rotary_factor"].refuse("only 1 is supported for this architecture");
  };
  expect_flag(config, "rope_interleaved", false);
  expect_whole_heads(config);
  RotaryConfig rotary{.base = positive(config, "rope_theta", 10000)};
  auto rope = config.find("rope_scaling");
  if (!rope || rope->members().empty()) rope = config.find("rope_parameters");
  if (!rope) return rotary;

  expect_whole_heads(*rope);
  rotary.base = positive(*rope, "rope_theta", rotary.base);
  const char* type_key = rope->find("rope_type") ? "rope_type" : "type";
  const auto type = rope->get<std::string>(type_key, "default");
  if (type == "linear") {
    rotary.interpolation = positive((*rope)["factor"]);
  } else if (type == "llama3") {
    constexpr const char* kOriginal = "original_max_position_embeddings";
    rotary.llama3 = {positive((*rope)["factor"]), positive((*rope)["low_freq_factor"]),
                     positive((*rope)["high_freq_factor"]),
                     size(config, kOriginal, size(*rope, kOriginal, max_positions))};
  } else if (type != "default" && !(nested && type == "dynamic")) {
    // InternVL's dynamic scaling begins only past max_position_embeddings.
    (*rope)[type_key].refuse("only the default, linear and llama3 rotary scalings are supported");
  }
  return rotary;
}

/// Absent means 4096, but null means that there is none.
int64_t sliding_window(const JsonField& config) {
  return size(config, "sliding_window", config.has("sliding_window") ? 0 : 4096);
}

void read_sizes(const JsonField& config, const DefaultSizes& defaults, ModelSpec& model) {
  model.layers = size(config, "num_hidden_layers", 32);
  model.hidden = size(config, "hidden_size", 4096);
  model.ffn_hidden = size(config, "intermediate_size", defaults.ffn_hidden);
  model.heads = size(config, "num_attention_heads", 32);
  // Null, unlike an absent key, means as many as there are heads in every family.
  const bool as_heads = defaults.kv_groups == 0 || config.has("num_key_value_heads");
  model.kv_groups =
      size(config, "num_key_value_heads", as_heads ? model.heads : defaults.kv_groups);
  model.head_size = size(config, "head_dim",
                         defaults.head_size > 0 ? defaults.head_size : model.hidden / model.heads);
  model.vocab_size = size(config, "vocab_size", defaults.vocab_size);
  model.max_positions = size(config, "max_position_embeddings", defaults.max_positions);
}

OrderedJson rope_members(const RotaryConfig& rotary) {
  if (rotary.llama3) {
    return {{"rope_theta", rotary.base},
            {"rope_type", "llama3"},
            {"factor", rotary.llama3->factor},
            {"low_freq_factor", rotary.llama3->low_freq_factor},
            {"high_freq_factor", rotary.llama3->high_freq_factor},
            {"original_max_position_embeddings", rotary.llama3->original_positions}};
  }
  if (rotary.interpolation == 1) return {{"rope_theta", rotary.base}, {"rope_type", "default"}};
  return {{"rope_theta", rotary.base}, {"rope_type", "linear"}, {"factor", rotary.interpolation}};
}

}  // namespace

Family llama_like(std::string_view model_type, std::string_view class_name) {
  return {.model_type = model_type,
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
}

ModelSpec read_llama_like(const JsonField& config, const DefaultSizes& defaults, bool nested) {
  ModelSpec model{.positions = PositionKind::rotary,
                  .norm = {NormKind::rms, positive(config, "rms_norm_eps", 1e-6)},
                  .activation = Activation::swiglu,
                  .linear_bias = false,
                  .qkv_bias = false,
                  .tied_output = config.get("tie_word_embeddings", false),
                  .hidden_dropout = 0,
                  .attention_dropout = dropout(config, "attention_dropout", 0)};
  const auto activation = config.get<std::string>("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    config["hidden_act"].refuse("only silu is supported");
  }
  read_sizes(config, defaults, model);
  model.rotary = read_rotary(config, model.max_positions, nested);
  return model;
}

void fit_llama_like(ModelSpec& model) {
  need(model.norm.kind == NormKind::rms, "LayerNorm");
  need(model.positions == PositionKind::rotary, "RMSNorm without rotary positions");
  need(model.activation == Activation::swiglu,
       fmt::format("RMSNorm with {}", setting_name(model.activation)));
  need(model.rotary.percent == 1, "rotary positions on only a part of each head");
  need(!model.rotary.llama3 || model.rotary.interpolation == 1, "two kinds of rotary scaling");
  model.rotary.interleaved = false;
}

void write_llama_like(const ModelSpec& model, OrderedJson& config) {
  const OrderedJson rope = rope_members(model.rotary);
  const bool scaled = model.rotary.llama3 || model.rotary.interpolation != 1;
  config.update({{"num_hidden_layers", model.layers},
                 {"hidden_size", model.hidden},
                 {"intermediate_size", model.ffn_hidden},
                 {"num_attention_heads", model.heads},
                 {"num_key_value_heads", model.kv_groups},
                 {"head_dim", model.head_size},
                 {"max_position_embeddings", model.max_positions},
                 {"hidden_act", "silu"},
                 {"rms_norm_eps", model.norm.epsilon},
                 {"attention_dropout", model.attention_dropout},
                 {"rope_theta", model.rotary.base}});
  if (scaled) (config["rope_scaling"] = rope).erase("rope_theta");
  config["rope_parameters"] = rope;
}

int64_t read_window(const JsonField& config, int64_t layers, int64_t full_layers) {
  const auto types = config.find("layer_types");
  if (types) {
    full_layers = 0;
    for (const JsonField& type : types->items()) {
      full_layers += type.as<std::string>() == "full_attention" ? 1 : 0;
    }
  }
  const int64_t window = sliding_window(config);
  if (full_layers >= layers) return 0;
  if (full_layers > 0 && window > 0) {
    config[config.find("use_sliding_window") ? "use_sliding_window" : "layer_types"].refuse(
        "a window on only some of the layers is not supported");
  }
  return window;
}

void write_window(const ModelSpec& model, OrderedJson& config) {
  config["sliding_window"] =
      model.attention_window > 0 ? OrderedJson(model.attention_window) : OrderedJson();
}

int64_t read_optional_window(const JsonField& config, int64_t layers) {
  if (!config.get("use_sliding_window", false)) return 0;
  return read_window(config, layers, config.get<int64_t>("max_window_layers", 28));
}

void write_optional_window(const ModelSpec& model, OrderedJson& config) {
  write_window(model, config);
  config["use_sliding_window"] = model.attention_window > 0;
  config["max_window_layers"] = model.attention_window > 0 ? 0 : model.layers;
}

}  // namespace bevatron::hugging_face
