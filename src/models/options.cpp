#include "models/options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "models/latent_options.h"
#include "models/mixture_options.h"
#include "ops/delta_net.h"

namespace bevatron {
namespace {

constexpr LayerSpelling kDeltaNetSpelling{.period_names_members = false};

std::vector<std::string_view> choices_of(const ModelOption& option) {
  std::vector<std::string_view> names;
  for (const auto name : std::views::split(option.choices, '|')) {
    names.emplace_back(name.begin(), name.end());
  }
  return names;
}

void add_rotary_options(const ModelSpec& model, std::vector<SetOption>& options) {
  const RotaryConfig& rotary = model.rotary;
  if (rotary.yarn) {
    options.push_back(
        {{"yarn", model.latent ? "--rope-type" : "--position-embedding-type"}, "yarn"});
  }
  if (rotary.long_rope) {
    const std::vector<double>& factors = rotary.long_rope->long_factors;
    options.push_back({{"long_rope", "--longrope-long-factors"},
                       fmt::format("{} ... {}", factors.front(), factors.back())});
  }
  if (rotary.dynamic) {
    options.push_back(
        {{"dynamic", "--dynamic-rope-factor"}, fmt::format("{}", rotary.dynamic->factor)});
  }
  if (model.window_rotary) {
    options.push_back(
        {{"window_rotary", "--window-rotary-base"}, fmt::format("{}", model.window_rotary->base)});
  }
}

bool is_positive(double value) { return std::isfinite(value) && value > 0; }

bool fits(const LayerSet& set, int64_t layers) {
  return set.size() <= layers && set == LayerSet::where(layers, [&](int64_t layer) {
                                   return std::ranges::count(set.numbers, layer) > 0;
                                 });
}

class FaultFinder {
 public:
  explicit FaultFinder(const ModelSpec& model) : model_(model) {}

  std::vector<std::string> find() && {
    visit_model_options(
        [&](const ModelOption& option, auto member) { check(option, model_.*member); });
    check({.flag = "--linear-attention-freq"}, model_.delta_net_layers);
    if (!model_.delta_net_layers.empty()) check(model_.delta_net);
    check({.flag = "--moe-layer-freq"}, model_.expert_layers);
    std::ranges::move(look_ahead_faults(model_), std::back_inserter(faults_));
    if (model_.has_experts())
      std::ranges::move(mixture_faults(model_), std::back_inserter(faults_));
    std::ranges::move(latent_faults(model_), std::back_inserter(faults_));
    if (turns_channels(model_)) check(model_.rotary);
    if (const auto& other = model_.window_rotary) {
      check(*other);
      expect(other->interleaved == model_.rotary.interleaved,
             "all layers must pair their rotary channels alike");
    }
    if (faults_.empty()) check_combinations();
    return std::move(faults_);
  }

 private:
  template <class... Args>
  void expect(bool holds, fmt::format_string<Args...> text, Args&&... args) {
    if (!holds) faults_.push_back(fmt::format(text, std::forward<Args>(args)...));
  }

  void check(const ModelOption& /*option*/, const auto& /*toggle_or_choice*/) {}
  void check(const ModelOption& option, const std::optional<double>& value) {
    if (!value) return;
    expect(option.is_rate ? *value >= 0 && *value < 1 : is_positive(*value),
           "{} is {}, but it must be {}", option.flag, *value,
           option.is_rate ? "from 0 to below 1" : "above 0");
  }
  void check(const ModelOption& option, const std::optional<int64_t>& id) {
    if (!id || model_.vocab_size == 0) return;
    expect(*id >= 0 && *id < model_.vocab_size, "{} is {}, but the model has only {} ids",
           option.flag, *id, model_.vocab_size);
  }
  void check(const ModelOption& option, const LayerSet& set) {
    expect(set.empty() || fits(set, model_.layers), "{} does not fit the model's {} layers",
           option.flag, model_.layers);
  }

  void check(const RotaryConfig& rotary) {
    const int64_t pairs = rotary.pairs(model_.rotary_head_size());
    const bool newer = rotary.yarn || rotary.long_rope || rotary.dynamic;
    expect(!newer || rotary.scalings() == 1,
           "YaRN, LongRoPE and --dynamic-rope-factor each exclude every other rotary scaling; keep "
           "one");
    if (const auto& yarn = rotary.yarn) {
      expect(rotary.base > 1, "YaRN needs a --rotary-base above 1, not {}", rotary.base);
      expect(yarn->original_positions > 0 &&
                 std::ranges::all_of(
                     std::array{yarn->factor, yarn->beta_fast, yarn->beta_slow, yarn->amplitude},
                     is_positive),
             "YaRN's settings must be above 0");
    }
    if (const auto& scaling = rotary.long_rope) {
      for (const auto& [name, factors] :
           {std::pair{"short", scaling->short_factors}, std::pair{"long", scaling->long_factors}}) {
        expect(
            pairs > 0 && std::ssize(factors) == pairs && std::ranges::all_of(factors, is_positive),
            "--longrope-{}-factors has {} numbers, but it needs one above 0 for each of a head's "
            "{} rotary pairs",
            name, factors.size(), pairs);
      }
      expect(scaling->original_positions > 0 && is_positive(scaling->amplitude),
             "LongRoPE's original positions must be above 1");
    }
    if (const auto& dynamic = rotary.dynamic) {
      expect(dynamic->original_positions > 0 && is_positive(dynamic->factor),
             "dynamic scaling's settings must be above 0");
      expect(pairs > 1, "--dynamic-rope-factor needs heads with more than one rotary pair");
    }
  }

  void check(const DeltaNetShape& shape) {
    expect(shape.value_heads % shape.key_heads == 0,
           "--linear-num-value-heads {} is not a multiple of --linear-num-key-heads {}",
           shape.value_heads, shape.key_heads);
    expect(shape.key_size <= DeltaRule::kLargestKey,
           "--linear-key-head-dim is {}, but it must be at most {}", shape.key_size,
           DeltaRule::kLargestKey);
    expect(shape.conv_width > 1, "--linear-conv-kernel-dim is {}, but it must be at least 2",
           shape.conv_width);
    // Megatron gives the layer's convolution and gate the MLP's activation.
    expect(model_.activation == Activation::swiglu,
           "gated DeltaNet layers use SiLU, so they need --swiglu");
  }

  void check_combinations() {
    expect(!model_.gate_limits || is_gated(model_.activation),
           "--activation-func-clamp-value and --glu-linear-offset need a gated MLP, such as "
           "--quick-geglu");
    expect(model_.gate_limits.clamp >= 0 &&
               std::isfinite(model_.gate_limits.clamp + model_.gate_limits.offset),
           "--activation-func-clamp-value must be above 0, and --glu-linear-offset finite");
    expect(!model_.qk_norm || !model_.wide_qk_norm,
           "--qk-layernorm and --qk-norm-across-heads exclude each other; keep one");
    expect(!model_.gainless_qk_norm || !(model_.qk_norm || model_.wide_qk_norm),
           "--qk-l2-norm excludes --qk-layernorm and --qk-norm-across-heads; keep one");
    expect(!model_.decays_qk_norm || !model_.vision || !model_.vision->tower.qk_norm,
           "--apply-wd-to-qk-layernorm does not reach the norms of a vision tower; remove it");
    expect(
        !model_.wide_qk_norm || (model_.norm.kind == NormKind::rms && !model_.norm.zero_centered),
        "--qk-norm-across-heads needs --normalization RMSNorm, without --apply-layernorm-1p");
    // transformers' image models apply these to an image's embeddings too, or to nothing.
    expect(!model_.vision ||
               !(model_.embedding_multiplier || model_.logit_multiplier || model_.logit_soft_cap),
           "a model that reads images cannot have --embedding-multiplier, --logit-multiplier or "
           "--final-logit-softcapping");
    for (const SetOption& set : model_.retro ? set_options(model_) : std::vector<SetOption>()) {
      expect(set.option.only_in_training, "a Retro model cannot have {}; remove it", set.text());
    }
  }

  const ModelSpec& model_;
  std::vector<std::string> faults_;
};

}  // namespace

std::string_view choice_name(const ModelOption& option, int value) {
  return choices_of(option).at(value);
}

std::optional<int> find_choice(const ModelOption& option, std::string_view name) {
  const std::vector<std::string_view> names = choices_of(option);
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) return std::nullopt;
  return static_cast<int>(found - names.begin());
}

std::string layers_text(const LayerSet& set, int64_t layers, const LayerSpelling& spelling) {
  for (int64_t period = 1; period <= layers; ++period) {
    if (layers % period == 0 && spelling.of_period(layers, period) == set)
      return std::to_string(period);
  }
  return fmt::format("[{}]", fmt::join(spelling.digits(set, layers), ","));
}

std::vector<SetOption> set_options(const ModelSpec& model) {
  std::vector<SetOption> options;
  visit_model_options([&]<class Field>(const ModelOption& option, Field ModelSpec::* member) {
    const Field& field = model.*member;
    if (field == Field{}) return;
    std::string& value = options.emplace_back(SetOption{option}).value;
    if constexpr (std::is_enum_v<Field>) {
      value = choice_name(option, static_cast<int>(field));
    } else if constexpr (std::is_same_v<Field, LayerSet>) {
      value = layers_text(field, model.layers, option.layers);
    } else if constexpr (!std::is_same_v<Field, bool>) {
      value = fmt::format("{}", *field);
    }
  });
  add_rotary_options(model, options);
  if (!model.delta_net_layers.empty()) {
    options.push_back({{"delta_net_layers", "--linear-attention-freq"},
                       layers_text(model.delta_net_layers, model.layers, kDeltaNetSpelling)});
  }
  const auto [clamp, offset] = model.gate_limits;
  if (clamp > 0)
    options.push_back({{"gate_clamp", "--activation-func-clamp-value"}, fmt::format("{}", clamp)});
  if (offset != 0)
    options.push_back({{"gate_offset", "--glu-linear-offset"}, fmt::format("{}", offset)});
  if (model.has_experts()) std::ranges::move(mixture_options(model), std::back_inserter(options));
  std::ranges::move(latent_options(model), std::back_inserter(options));
  std::ranges::move(look_ahead_options(model), std::back_inserter(options));
  return options;
}

void simplify_options(ModelSpec& model) {
  const auto reset_if = [](auto& field, const auto& idle) {
    if (field == idle) field.reset();
  };
  reset_if(model.embedding_dropout, model.hidden_dropout);
  reset_if(model.embedding_init_std, model.init_std);
  reset_if(model.embedding_multiplier, 1.0);
  reset_if(model.residual_multiplier, 1.0);
  reset_if(model.logit_multiplier, 1.0);
  reset_if(model.attention_scale, std::pow(static_cast<double>(model.head_size), -0.5));
  if (model.has_output_bias() == model.linear_bias) model.output_bias = OutputBias::as_mlp;
  const bool tower_norms = model.vision && model.vision->tower.qk_norm;
  model.decays_qk_norm &= model.qk_norm || model.wide_qk_norm || tower_norms;
  if (model.delta_net_layers.empty()) model.delta_net = {};
  if (!model.has_experts()) model.mixture = {};
  if (model.look_ahead.depths == 0) model.look_ahead = {};
  if (model.latent) {
    if (!model.latent->normed || model.latent->norm_epsilon == model.norm.epsilon)
      model.latent->norm_epsilon.reset();
    if (model.positions == PositionKind::none) model.positions = PositionKind::rotary;
  }
  if (RouterOptions& router = model.mixture.router; router.chosen_groups == router.groups) {
    router.groups = router.chosen_groups = router.group_summands = 1;
  }

  if (model.layers_without_window.size() == model.layers) model.attention_window = 0;
  if (model.attention_window == 0) {
    model.layers_without_window = {};
    model.window_rotary.reset();
  }
  if (model.window_rotary && model.layers_without_window.empty())
    model.rotary = *model.window_rotary;
  reset_if(model.window_rotary, model.rotary);
  if (!turns_channels(model)) {
    model.layers_without_rotary = {};
    model.window_rotary.reset();
    model.rotary.yarn.reset();
    model.rotary.long_rope.reset();
    model.rotary.dynamic.reset();
  }
}

int64_t default_sequence_length(const ModelSpec& model) {
  const bool all_windowed = model.attention_window > 0 && model.layers_without_window.empty();
  return all_windowed ? std::min(model.attention_window, model.max_positions) : model.max_positions;
}

std::vector<std::string> option_faults(const ModelSpec& model) { return FaultFinder(model).find(); }

}  // namespace bevatron
