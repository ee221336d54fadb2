#include "formats/hugging_face/fitting.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/settings.h"
#include "formats/hugging_face/config_fields.h"
#include "models/options.h"

namespace bevatron::hugging_face {
namespace {

/// Numbers may differ by what fp32 rounds away, as a typed square root does from a computed one.
bool same_setting(const OrderedJson& one, const OrderedJson& other) {
  if (!one.is_number_float() || !other.is_number_float()) return one == other;
  return std::abs(one.get<double>() - other.get<double>()) <= 1e-7 * std::abs(one.get<double>());
}

/// The first flag that the logits of `model` depend on and that `other` does not have as well.
std::optional<std::string> option_only_in(const ModelSpec& model, const ModelSpec& other) {
  const std::vector<SetOption> others = set_options(other);
  for (const SetOption& set : set_options(model)) {
    const bool shared = std::ranges::count(others, set.text(), &SetOption::text) > 0;
    if (!shared && !set.option.only_in_training) return set.text();
  }
  return std::nullopt;
}

/// Names a setting in which `kept` differs from `model`.
std::string lost_setting(const std::string& key, const ModelSpec& model, const ModelSpec& kept,
                         const Family& family) {
  const std::string_view type = family.model_type;
  for (const SetOption& set : set_options(model)) {
    if (set.option.key == key) return fmt::format("{}, unlike {}", set.text(), type);
  }
  for (const SetOption& set : set_options(kept)) {
    if (set.option.key == key) return fmt::format("no {}, unlike {}", set.text(), type);
  }
  if (key == "mixture" || key == "expert_layers" || key == "gate_limits") {
    if (const auto set = option_only_in(model, kept))
      return fmt::format("{}, unlike {}", *set, type);
    if (const auto set = option_only_in(kept, model))
      return fmt::format("no {}, unlike {}", *set, type);
  }
  if (key == "norm") return fmt::format("no --apply-layernorm-1p, unlike {}", type);
  if (key == "attention_window") return fmt::format("a sliding window, unlike {}", type);
  return fmt::format("{} {}, unlike {}", key, settings_json(model).value(key, OrderedJson()).dump(),
                     type);
}

void expect_same_logits(const ModelSpec& model, const ModelSpec& kept, const Family& family) {
  const OrderedJson wanted = settings_json(model);
  const OrderedJson found = settings_json(kept);
  for (const OrderedJson* settings : {&wanted, &found}) {
    for (const auto& [key, value] : settings->items()) {
      if (same_setting(wanted.value(key, OrderedJson()), found.value(key, OrderedJson()))) continue;
      need(false, lost_setting(key, model, kept, family));
    }
  }
}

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

/// What a family's keys do not say, or what the logits do not depend on.
void carry_over(const ModelSpec& model, ModelSpec& kept) {
  const auto carry = [&](auto... members) { ((kept.*members = model.*members), ...); };
  carry(&ModelSpec::vocab_size, &ModelSpec::vocab_multiple, &ModelSpec::max_positions,
        &ModelSpec::tied_output, &ModelSpec::hidden_dropout, &ModelSpec::attention_dropout,
        &ModelSpec::init_std, &ModelSpec::retro, &ModelSpec::vision);
  kept.mixture.balancing = model.mixture.balancing;
  if (kept.expert_layers.size() == kept.layers) carry(&ModelSpec::ffn_hidden);
  visit_model_options([&](const ModelOption& option, auto member) {
    if (option.only_in_training) carry(member);
  });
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
  expect_same_logits(model, kept, family);
  return model;
}

}  // namespace bevatron::hugging_face
