#include <cmath>

#include "checkpoint/settings.h"
#include "formats/hugging_face/config.h"
#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/vision.h"

namespace bevatron::hugging_face {
namespace {

double dropout(const JsonField& config, std::string_view key, double fallback) {
  const double value = config.get(key, fallback);
  if (std::isnan(value) || value < 0 || value >= 1)
    config[key].refuse("it must be at least 0 and below 1");
  return value;
}

Activation gpt2_activation(const JsonField& config) {
  const auto name = config.get<std::string>("activation_function", "gelu_new");
  if (name == "gelu" || name == "gelu_python") return Activation::gelu_erf;
  if (name == "relu2") return Activation::squared_relu;
  if (name != "gelu_new" && name != "gelu_pytorch_tanh" && name != "gelu_fast") {
    config["activation_function"].refuse("only gelu_new, gelu and relu2 are supported");
  }
  return Activation::gelu_tanh;
}

// Where a member is absent, the fallbacks here and below are those of transformers.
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
  model.activation = gpt2_activation(config);
  model.tied_output = config.get("tie_word_embeddings", true);
  model.hidden_dropout = dropout(config, "resid_pdrop", 0.1);
  model.attention_dropout = dropout(config, "attn_pdrop", 0.1);
  return model;
}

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

/// `full_layers` have no window, unless layer_types says which.
int64_t common_window(const JsonField& config, int64_t layers, int64_t full_layers) {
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

struct FamilySizes {
  int64_t ffn_hidden;
  int64_t kv_groups;  ///< 0 for as many as there are heads.
  int64_t vocab_size;
  int64_t max_positions;
};

FamilySizes default_sizes(Architecture architecture) {
  if (architecture == Architecture::mistral) return {14336, 8, 32000, 131072};
  if (architecture == Architecture::qwen2) return {22016, 32, 151936, 32768};
  return {11008, 0, 32000, 2048};
}

void read_sizes(const JsonField& config, const FamilySizes& defaults, ModelSpec& model) {
  model.layers = size(config, "num_hidden_layers", 32);
  model.hidden = size(config, "hidden_size", 4096);
  model.ffn_hidden = size(config, "intermediate_size", defaults.ffn_hidden);
  model.heads = size(config, "num_attention_heads", 32);
  // Null, unlike an absent key, means as many as there are heads in every family.
  const bool as_heads = defaults.kv_groups == 0 || config.has("num_key_value_heads");
  model.kv_groups =
      size(config, "num_key_value_heads", as_heads ? model.heads : defaults.kv_groups);
  model.head_size = size(config, "head_dim", model.hidden / model.heads);
  model.vocab_size = size(config, "vocab_size", defaults.vocab_size);
  model.max_positions = size(config, "max_position_embeddings", defaults.max_positions);
}

ModelSpec read_llama_family(const JsonField& config, Architecture architecture, bool nested) {
  ModelSpec model{.positions = PositionKind::rotary,
                  .norm = {NormKind::rms, positive(config, "rms_norm_eps", 1e-6)},
                  .activation = Activation::swiglu,
                  .linear_bias = false,
                  .qkv_bias = architecture == Architecture::qwen2,
                  .tied_output = config.get("tie_word_embeddings", false),
                  .hidden_dropout = 0,
                  .attention_dropout = dropout(config, "attention_dropout", 0)};
  const auto activation = config.get<std::string>("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    config["hidden_act"].refuse("only silu is supported");
  }
  read_sizes(config, default_sizes(architecture), model);
  model.rotary = read_rotary(config, model.max_positions, nested);
  if (architecture == Architecture::llama) {
    model.linear_bias = model.qkv_bias = config.get("attention_bias", false);
    if (config.get("mlp_bias", false) != model.linear_bias) {
      config[model.linear_bias ? "attention_bias" : "mlp_bias"].refuse(
          "attention_bias and mlp_bias are supported only together");
    }
  } else if (architecture == Architecture::mistral) {
    model.attention_window = common_window(config, model.layers, 0);
  } else if (config.get("use_sliding_window", false)) {
    model.attention_window =
        common_window(config, model.layers, config.get<int64_t>("max_window_layers", 28));
  }
  return model;
}

Architecture architecture_of(const JsonField& config) {
  const auto type = config["model_type"].as<std::string>();
  if (type == "gpt2") return Architecture::gpt2;
  if (type == "llama") return Architecture::llama;
  if (type == "mistral") return Architecture::mistral;
  if (type == "qwen2") return Architecture::qwen2;
  config["model_type"].refuse(
      "only gpt2, llama, mistral and qwen2 are supported, alone or inside llava, internvl, "
      "internvl_chat or NVLM_D");
}

}  // namespace

ModelConfig read_config(const Path& file) {
  const JsonField config = JsonField::read(file);
  if (const auto quantization = config.find("quantization_config")) {
    quantization->refuse("quantized models are not supported; use the 16-bit or 32-bit weights");
  }
  if (read_lone_tower_config(config, file)) {
    config["model_type"].refuse(
        "that is only a vision tower; join it to a language model with `bevatron convert --load "
        "MODEL --vision-tower TOWER`");
  }
  const std::optional<ModelConfig> with_images = read_vision_config(config, file);
  return with_images ? *with_images : read_decoder_config(config, file, /*nested=*/false);
}

ModelConfig read_decoder_config(const JsonField& config, const Path& file, bool nested) {
  const Architecture architecture = architecture_of(config);
  ModelSpec model = architecture == Architecture::gpt2
                        ? read_gpt2(config)
                        : read_llama_family(config, architecture, nested);
  model.init_std = config.get("initializer_range", 0.02);
  check_model_sizes(model, file);
  return {architecture, model};
}

}  // namespace bevatron::hugging_face
