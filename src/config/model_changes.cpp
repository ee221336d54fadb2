#include "config/model_changes.h"

#include <algorithm>
#include <array>

#include "checkpoint/settings.h"
#include "config/flags/value_type.h"
#include "config/flags/words.h"
#include "config/list_expression.h"
#include "models/options.h"

namespace bevatron {
namespace {

bool same_tensors(const ModelSpec& left, const ModelSpec& right) {
  return std::ranges::equal(
      logical_tensors(left), logical_tensors(right),
      [](auto& one, auto& other) { return one.name == other.name && one.shape == other.shape; });
}

/// Megatron's LEFT,RIGHT counts the keys on each side of the query, and -1 is all of them.
void read_window_size(ModelChanges& changes) {
  constexpr std::string_view kFlag = "--window-size";
  if (!changes.flags.has(kFlag)) return;
  const std::string text = changes.flags.text(kFlag);
  const std::vector<std::string_view> sides = split_words(text, "(), ");
  const int64_t left = sides.size() == 2 ? parse_integer(sides[0]).value_or(-2) : -2;
  if (left >= -1 && left < static_cast<int64_t>(kMaxLength) && parse_integer(sides[1]) == 0) {
    return changes.set(kFlag, changes.model.attention_window, left + 1);
  }
  changes.findings.problem(
      "{} {} must be N,0, where a query sees itself and the N tokens before it; a decoder sees "
      "none "
      "after it",
      kFlag, text);
}

void read_delta_net(ModelChanges& changes) {
  constexpr std::string_view kVariant = "--experimental-attention-variant gated_delta_net";
  constexpr std::string_view kLayers = "--linear-attention-freq";
  ModelSpec& model = changes.model;
  if (model.delta_net_layers.empty() && !changes.flags.has("--experimental-attention-variant")) {
    return changes.findings.idle_without(
        kVariant, {kLayers, "--linear-num-key-heads", "--linear-num-value-heads",
                   "--linear-key-head-dim", "--linear-value-head-dim", "--linear-conv-kernel-dim"});
  }
  if (model.delta_net_layers.empty() && !changes.flags.has(kLayers)) {
    changes.findings.problem("{} needs {}; Qwen3.5 has 4", kVariant, kLayers);
  }
  changes.take_layers(kLayers, {.period_names_members = false}, model.delta_net_layers);
  changes.take("--linear-num-key-heads", model.delta_net.key_heads);
  changes.take("--linear-num-value-heads", model.delta_net.value_heads);
  changes.take("--linear-key-head-dim", model.delta_net.key_size);
  changes.take("--linear-value-head-dim", model.delta_net.value_size);
  changes.take("--linear-conv-kernel-dim", model.delta_net.conv_width);
}

}  // namespace

std::string ModelChanges::show(std::optional<double> value) {
  return value ? show(*value) : "none of its own";
}

std::string ModelChanges::show(NormKind kind) {
  return kind == NormKind::rms ? "RMSNorm" : "LayerNorm";
}

std::string ModelChanges::show(PositionKind kind) {
  return std::array{"learned_absolute", "rope", "none"}[static_cast<int>(kind)];
}

std::string ModelChanges::show(Activation kind) {
  constexpr std::array<std::string_view, 4> kUsual{"tanh GELU", "exact GELU", "squared ReLU",
                                                   "SwiGLU"};
  const auto index = static_cast<size_t>(kind);
  return std::string(index < kUsual.size() ? kUsual[index] : setting_name(kind));
}

std::string ModelChanges::show(const std::optional<Llama3Scaling>& scaling) {
  return scaling ? fmt::format("a factor of {}", scaling->factor) : "no scaling";
}

bool ModelChanges::allows(std::string_view flag, const std::string& conflict) {
  if (saved_wins && !flags.overrides(flag)) {
    findings.warn("{}; the checkpoint wins, because of --use-checkpoint-args", conflict);
    return false;
  }
  if (!same_tensors(model, saved->model)) {
    findings.problem("{}, so its weights do not fit; remove the flag", conflict);
    return false;
  }
  findings.warn("{}; the flag wins", conflict);
  return true;
}

void ModelChanges::take_layers(std::string_view flag, const LayerSpelling& spelling,
                               LayerSet& field) {
  if (!flags.has(flag) || model.layers == 0) return;
  const std::string text = flags.text(flag);
  if (const int64_t period = parse_integer(text).value_or(0); period > 0) {
    return set(flag, field, spelling.of_period(model.layers, period));
  }
  const auto digits = parse_list_expression(text);
  if (!digits || std::ranges::any_of(*digits, [](int64_t digit) { return digit > 1; })) {
    findings.problem("{} {} must be a number above 0, or a list of 0 and 1 such as ([1]*3+[0])*2",
                     flag, text);
  } else if (std::ssize(*digits) != model.layers) {
    findings.problem("{} {} lists {} layers, but the model has {}", flag, text, digits->size(),
                     model.layers);
  } else {
    set(flag, field, spelling.of_digits(*digits));
  }
}

void read_layer_options(ModelChanges& changes) {
  const Flags& flags = changes.flags;
  read_window_size(changes);
  read_delta_net(changes);
  visit_model_options([&]<class Field>(const ModelOption& option, Field ModelSpec::* member) {
    if (!flags.has(option.flag)) return;
    Field& field = changes.model.*member;
    if constexpr (std::is_same_v<Field, bool>) {
      // Latent attention has taken the one flag for its own norms, and the other is a run's.
      const bool taken = member == &ModelSpec::qk_norm && changes.model.latent;
      if (!taken && member != &ModelSpec::decays_qk_norm) changes.set(option.flag, field, true);
    } else if constexpr (std::is_enum_v<Field>) {
      changes.choose(option.flag, field);
    } else if constexpr (std::is_same_v<Field, LayerSet>) {
      changes.take_layers(option.flag, option.layers, field);
    } else if constexpr (std::is_same_v<Field, std::optional<double>>) {
      changes.set(option.flag, field, flags.real(option.flag));
    } else {
      changes.set(option.flag, field, flags.integer(option.flag));
    }
  });
  if (changes.model.attention_window == 0) {
    changes.findings.idle_without("--window-size",
                                  {"--window-attn-skip-freq", "--window-rotary-base"});
  }
}

}  // namespace bevatron
