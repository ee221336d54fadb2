#include "formats/foreign/same_logits.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/settings.h"
#include "models/options.h"

namespace bevatron {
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
                         std::string_view type) {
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

}  // namespace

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

std::vector<std::string> logit_differences(const ModelSpec& model, const ModelSpec& kept,
                                           std::string_view name) {
  const OrderedJson wanted = settings_json(model);
  const OrderedJson found = settings_json(kept);
  OrderedJson either = wanted;
  either.update(found);
  std::vector<std::string> differences;
  for (const auto& [key, value] : either.items()) {
    if (!same_setting(wanted.value(key, OrderedJson()), found.value(key, OrderedJson())))
      differences.push_back(lost_setting(key, model, kept, name));
  }
  return differences;
}

}  // namespace bevatron
