#include <nlohmann/json.hpp>

#include "checkpoint/settings.h"
#include "formats/hugging_face/config.h"
#include "formats/hugging_face/vision.h"

namespace bevatron::hugging_face {
namespace {

constexpr std::array kDecoderTypes{"gpt2", "llama", "mistral", "qwen2"};

void need(bool holds, std::string_view otherwise) {
  if (holds) return;
  fail<UsageError>(
      "--to hf: none of GPT-2, LLaMA, Mistral and Qwen2 can compute this model, because it has {}; "
      "use --to megatron or --to native",
      otherwise);
}

ModelConfig as_gpt2(ModelSpec model) {
  need(model.positions != PositionKind::rotary, "LayerNorm with rotary positions");
  need(!is_gated(model.activation), "LayerNorm with SwiGLU");
  need(model.heads * model.head_size == model.hidden,
       "LayerNorm with heads that do not add up to the hidden size");
  need(model.attention_window == 0, "LayerNorm with a sliding window");
  model.positions = PositionKind::learned;
  model.kv_groups = model.heads;
  model.linear_bias = model.qkv_bias = true;
  return {Architecture::gpt2, model};
}

ModelConfig as_llama_family(ModelSpec model) {
  need(model.positions == PositionKind::rotary, "RMSNorm without rotary positions");
  need(model.activation == Activation::swiglu,
       fmt::format("RMSNorm with {}", setting_name(model.activation)));
  need(model.rotary.percent == 1, "rotary positions on only a part of each head");
  need(!model.rotary.llama3 || model.rotary.interpolation == 1, "two kinds of rotary scaling");
  model.rotary.interleaved = false;
  if (model.qkv_bias && !model.linear_bias) return {Architecture::qwen2, model};

  const bool fits_llama = model.attention_window == 0 && model.hidden % model.heads == 0;
  need(fits_llama || !model.linear_bias,
       "biases with a sliding window, or with heads that do not divide the hidden size");
  model.qkv_bias = model.linear_bias;
  return {fits_llama ? Architecture::llama : Architecture::mistral, model};
}

OrderedJson gpt2_members(const ModelSpec& model) {
  const char* activation = model.activation == Activation::gelu_tanh ? "gelu_new" : "gelu";
  if (model.activation == Activation::squared_relu) activation = "relu2";
  return {{"n_layer", model.layers},
          {"n_embd", model.hidden},
          {"n_inner", model.ffn_hidden},
          {"n_head", model.heads},
          {"n_positions", model.max_positions},
          {"activation_function", activation},
          {"layer_norm_epsilon", model.norm.epsilon},
          {"embd_pdrop", model.hidden_dropout},
          {"resid_pdrop", model.hidden_dropout},
          {"attn_pdrop", model.attention_dropout}};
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

OrderedJson llama_family_members(const ModelConfig& config) {
  const ModelSpec& model = config.model;
  const OrderedJson rope = rope_members(model.rotary);
  const bool scaled = model.rotary.llama3 || model.rotary.interpolation != 1;
  OrderedJson members{{"num_hidden_layers", model.layers},
                      {"hidden_size", model.hidden},
                      {"intermediate_size", model.ffn_hidden},
                      {"num_attention_heads", model.heads},
                      {"num_key_value_heads", model.kv_groups},
                      {"head_dim", model.head_size},
                      {"max_position_embeddings", model.max_positions},
                      {"hidden_act", "silu"},
                      {"rms_norm_eps", model.norm.epsilon},
                      {"attention_dropout", model.attention_dropout},
                      {"rope_theta", model.rotary.base}};
  if (scaled) (members["rope_scaling"] = rope).erase("rope_theta");
  members["rope_parameters"] = rope;

  const bool window = model.attention_window > 0;
  if (config.architecture == Architecture::llama) {
    members["attention_bias"] = model.qkv_bias;
    members["mlp_bias"] = model.linear_bias;
  } else {
    members["sliding_window"] = window ? OrderedJson(model.attention_window) : OrderedJson();
  }
  if (config.architecture == Architecture::qwen2) {
    members["use_sliding_window"] = window;
    members["max_window_layers"] = window ? 0 : model.layers;
  }
  return members;
}

}  // namespace

ModelConfig nearest_config(const ModelSpec& model) {
  ModelConfig config = model.norm.kind == NormKind::layer ? as_gpt2(model) : as_llama_family(model);
  config.model.norm.zero_centered = false;
  if (model.vision) choose_vision_layout(config);
  return config;
}

std::string_view model_type(const ModelConfig& config) {
  return config.model.vision ? kVisionModelTypes.at(static_cast<size_t>(config.layout))
                             : kDecoderTypes.at(static_cast<size_t>(config.architecture));
}

OrderedJson config_json(const ModelConfig& config, DType dtype, const DeclaredIds& ids) {
  constexpr const char* kClasses[] = {"GPT2LMHeadModel", "LlamaForCausalLM", "MistralForCausalLM",
                                      "Qwen2ForCausalLM"};
  const auto index = static_cast<size_t>(config.architecture);
  const auto id = [](std::optional<int32_t> value) {
    return value ? OrderedJson(*value) : OrderedJson();
  };
  const std::vector<OrderedJson> ends(ids.ends.begin(), ids.ends.end());
  OrderedJson eos = ends.size() == 1 ? ends.front() : OrderedJson();
  if (ends.size() > 1) eos = ends;
  // transformers takes it for a row of the embedding.
  const OrderedJson pad =
      ids.pad.value_or(0) < config.model.vocab_size ? id(ids.pad) : OrderedJson();
  const char* dtype_name = dtype == DType::bf16 ? "bfloat16" : "float32";
  if (dtype == DType::f16) dtype_name = "float16";

  OrderedJson members{{"architectures", OrderedJson::array({kClasses[index]})},
                      {"model_type", kDecoderTypes.at(index)},
                      {"dtype", dtype_name},
                      {"torch_dtype", dtype_name},
                      {"vocab_size", config.model.vocab_size},
                      {"bos_token_id", id(ids.bos)},
                      {"eos_token_id", eos},
                      {"pad_token_id", pad},
                      {"tie_word_embeddings", config.model.tied_output},
                      {"initializer_range", config.model.init_std}};
  const OrderedJson own = config.architecture == Architecture::gpt2 ? gpt2_members(config.model)
                                                                    : llama_family_members(config);
  members.update(own);
  return members;
}

}  // namespace bevatron::hugging_face
