#include <nlohmann/json.hpp>

#include "formats/hugging_face/config_fields.h"
#include "formats/hugging_face/expert_keys.h"

namespace bevatron::hugging_face {
namespace {

constexpr double kQuickGeluSlope = 1.702;

void read_gpt_oss(const JsonField& config, ModelSpec& model) {
  const double slope = config.get("swiglu_alpha", kQuickGeluSlope);
  if (slope != kQuickGeluSlope && slope != 1) {
    config["swiglu_alpha"].refuse("only 1.702 and 1 are supported");
  }
  model.activation = slope == 1 ? Activation::swiglu : Activation::quick_geglu;
  model.gate_limits = {.clamp = positive(config, "swiglu_limit", 7), .offset = 1};
  model.linear_bias = model.mixture.router_bias = true;
  model.softmax = SoftmaxKind::learnable;
  read_attention_bias(config, model, true);
  read_layer_types(config, window_size(config, 128), LayerSet::every(model.layers, 2), model);
  if (!has_rotary_object(config)) {
    model.rotary.yarn = {
        .factor = 32,
        .original_positions = size(config, "original_max_position_embeddings", 4096),
        .whole_pairs = false,
        .amplitude = yarn_amplitude(32)};
  }
}

void write_gpt_oss(const ModelSpec& model, OrderedJson& config) {
  config["hidden_act"] = "silu";  // The class does not read it, but other programs insist on this.
  config["experts_per_token"] = model.mixture.router.chosen;  // Its publisher's code reads this.
  config["swiglu_alpha"] = model.activation == Activation::swiglu ? 1 : kQuickGeluSlope;
  if (model.gate_limits.clamp > 0) config["swiglu_limit"] = model.gate_limits.clamp;
  write_attention_bias(model, config);
  write_layer_types(model, config);
  if (model.attention_window == 0) config["sliding_window"] = 128;  // Null is not accepted.
  config.emplace("rope_scaling", nullptr);  // Without the key, transformers 4 assumes YaRN.
}

}  // namespace

Family gpt_oss() {
  const LlamaDefaults defaults{.layers = 36,
                               .hidden = 2880,
                               .ffn_hidden = 2880,
                               .heads = 64,
                               .kv_groups = 8,
                               .head_size = 64,
                               .vocab_size = 201088,
                               .max_positions = 131072,
                               .norm_epsilon = 1e-5,
                               .rotary = {.base = 150000}};
  Family family = mixture_like("gpt_oss", "GptOssForCausalLM", defaults,
                               {.count_alias = "num_experts", .count = 128, .chosen = 4},
                               {read_gpt_oss, write_gpt_oss});
  constexpr Family::Form kTurned = Family::Form::turned;
  for (const Family::Name& name : std::initializer_list<Family::Name>{
           {"attention.sinks.weight", "self_attn.sinks"},
           {"mlp.router", "mlp.router"},
           {"mlp.experts.*.gate.weight", "mlp.experts.gate_up_proj", kTurned},
           {"mlp.experts.*.up.weight", "mlp.experts.gate_up_proj", kTurned},
           {"mlp.experts.*.down.weight", "mlp.experts.down_proj", kTurned},
           {"mlp.experts.*.gate.bias", "mlp.experts.gate_up_proj_bias", kTurned},
           {"mlp.experts.*.up.bias", "mlp.experts.gate_up_proj_bias", kTurned},
           {"mlp.experts.*.down.bias", "mlp.experts.down_proj_bias", kTurned}}) {
    family.name(name);
  }
  family.fit = [fit = family.fit](ModelSpec& model) {
    fit(model);
    // A sink of zero adds 1.
    if (model.softmax == SoftmaxKind::off_by_one) model.softmax = SoftmaxKind::learnable;
  };
  family.suits = [](const ModelSpec& model) {
    return model.has_experts() && (model.softmax != SoftmaxKind::vanilla || model.gate_limits);
  };
  return family;
}

}  // namespace bevatron::hugging_face
