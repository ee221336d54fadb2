#include "formats/hugging_face/fitting.h"

#include <nlohmann/json.hpp>

#include "formats/foreign/same_logits.h"
#include "formats/hugging_face/config_fields.h"
#include "models/options.h"

namespace bevatron::hugging_face {
namespace {

/// Biases that `model` lacks are written as zeros, and gains get their one added.
void adopt_weights(ModelSpec& model, const ModelSpec& kept, const Family& family) {
  need(kept.linear_bias >= model.linear_bias && kept.qkv_bias >= model.qkv_bias &&
           kept.has_output_bias() >= model.has_output_bias() &&
           kept.mixture.router_bias >= model.mixture.router_bias,
       fmt::format("biases that {} lacks", family.model_type));
  model.linear_bias = kept.linear_bias;
  model.qkv_bias = kept.qkv_bias;
  model.output_bias = kept.output_bias;
  model.mixture.router_bias = kept.mixture.router_bias;
  model.mixture.expert_bias |= kept.mixture.expert_bias;
  model.norm.zero_centered = model.norm.zero_centered && kept.norm.zero_centered;
}

}  // namespace

ModelSpec read_family(const Family& family, const JsonField& config) {
  expect_flag(config, "is_causal", true);
  expect_flag(config, "use_bidirectional_attention", false);
  if (const auto layers = config.find("per_layer_config"); layers && !layers->members().empty()) {
    layers->refuse("settings for single layers are not supported");
  }
  ModelSpec model = family.read(config);
  model.init_std = config.get("initializer_range", 0.02);
  simplify_options(model);
  return model;
}

ModelSpec fitted_to(const Family& family, ModelSpec model) {
  need(!family.heads_divide_hidden || model.hidden % model.heads == 0,
       "heads that do not divide the hidden size");
  family.fit(model);
  OrderedJson written = OrderedJson::object();
  family.write(model, written);
  ModelSpec kept = read_family(family, JsonField::parse(written.dump(), "the export"));
  adopt_weights(model, kept, family);
  carry_over(model, kept);
  for (const std::string& difference : logit_differences(model, kept, family.model_type))
    need(false, difference);
  return model;
}

}  // namespace bevatron::hugging_face
