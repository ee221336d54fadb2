#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/families/qwen3_5.h"

namespace bevatron::hugging_face {
namespace {

constexpr std::pair<const char*, int64_t DeltaNetShape::*> kDeltaNetKeys[] = {
    {"linear_num_key_heads", &DeltaNetShape::key_heads},
    {"linear_num_value_heads", &DeltaNetShape::value_heads},
    {"linear_key_head_dim", &DeltaNetShape::key_size},
    {"linear_value_head_dim", &DeltaNetShape::value_size},
    {"linear_conv_kernel_dim", &DeltaNetShape::conv_width}};

LayerSet read_delta_net_layers(const JsonField& config, int64_t layers) {
  if (const auto listed = listed_layers(config, layers, "linear_attention")) return *listed;
  return LayerSet::every(layers, size(config, "full_attention_interval", 4)).others(layers);
}

}  // namespace

void read_qwen3_5(const JsonField& config, ModelSpec& model) {
  model.norm.zero_centered = model.qk_norm = model.attention_gate = true;
  read_attention_bias(config, model);
  model.delta_net_layers = read_delta_net_layers(config, model.layers);
  for (const auto& [key, member] : kDeltaNetKeys) {
    model.delta_net.*member = size(config, key, DeltaNetShape().*member);
  }
  if (!model.delta_net_layers.empty() && model.activation != Activation::swiglu) {
    config["hidden_act"].refuse("linear_attention layers are supported only with silu");
  }
  // Published files have these two, which other programs follow and transformers does not read.
  expect_flag(config, "attn_output_gate", true);
  if (read_activation_key(config, "output_gate_type", Activation::silu) != Activation::silu) {
    config["output_gate_type"].refuse("only silu is supported");
  }
}

void write_qwen3_5(const ModelSpec& model, OrderedJson& config) {
  write_attention_bias(model, config);
  OrderedJson& types = config["layer_types"] = OrderedJson::array();
  for (int64_t layer = 0; layer < model.layers; ++layer) {
    types.push_back(model.delta_net_layers.contains(layer) ? "linear_attention" : "full_attention");
  }
  for (const auto& [key, member] : kDeltaNetKeys) config[key] = model.delta_net.*member;
}

void add_qwen3_5_mixers(Family& family) {
  using enum Family::Form;
  name_query_key_norms(family);
  for (const Family::Name& name : std::initializer_list<Family::Name>{
           {"attention.query", "self_attn.q_proj", by_head},
           {"attention.gate", "self_attn.q_proj", by_head},
           {"delta_net.query", "linear_attn.in_proj_qkv"},
           {"delta_net.key", "linear_attn.in_proj_qkv"},
           {"delta_net.value", "linear_attn.in_proj_qkv"},
           {"delta_net.gate", "linear_attn.in_proj_z"},
           {"delta_net.beta", "linear_attn.in_proj_b"},
           {"delta_net.alpha", "linear_attn.in_proj_a"},
           {"delta_net.query_conv", "linear_attn.conv1d", convolution},
           {"delta_net.key_conv", "linear_attn.conv1d", convolution},
           {"delta_net.value_conv", "linear_attn.conv1d", convolution},
           {"delta_net.decay.weight", "linear_attn.A_log"},
           {"delta_net.decay.bias", "linear_attn.dt_bias"},
           {"delta_net.norm", "linear_attn.norm"},
           {"delta_net.output", "linear_attn.out_proj"}}) {
    family.name(name);
  }
  family.fit = [fit = family.fit, type = family.model_type](ModelSpec& model) {
    need(!model.rotary.interleaved, fmt::format("--rotary-interleaved, unlike {}", type));
    fit(model);
  };
}

bool has_qwen3_5_mixers(const ModelSpec& model) {
  return model.norm.kind == NormKind::rms &&
         ((model.attention_gate && model.qk_norm) || !model.delta_net_layers.empty());
}

Family qwen3_5_text() {
  const LlamaDefaults defaults{.ffn_hidden = 12288,
                               .heads = 16,
                               .kv_groups = 4,
                               .head_size = 256,
                               .vocab_size = 248320,
                               .max_positions = 32768,
                               .rotary = {.percent = 0.25}};
  Family family =
      llama_like("qwen3_5_text", "Qwen3_5ForCausalLM", defaults, {read_qwen3_5, write_qwen3_5});
  add_qwen3_5_mixers(family);
  family.suits = has_qwen3_5_mixers;
  return family;
}

}  // namespace bevatron::hugging_face
