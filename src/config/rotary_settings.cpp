#include <algorithm>
#include <cmath>

#include "config/flags/value_type.h"
#include "config/model_changes.h"
#include "models/latent_options.h"

namespace bevatron {
namespace {

constexpr std::string_view kOriginalPositions = "--original-max-position-embeddings";

/// Changes a scaling that is being read; ModelChanges judges the result as a whole.
template <class T>
void take_part(const Flags& flags, std::string_view flag, T& field) {
  if (!flags.has(flag)) return;
  if constexpr (std::is_same_v<T, int64_t>) {
    field = *flags.integer(flag);
  } else if constexpr (std::is_same_v<T, double>) {
    field = *flags.real(flag);
  } else {
    field.clear();
    for (const std::string& word : flags.list(flag)) field.push_back(parse_real(word).value());
  }
}

/// The first of `names` that is given, or else the last.
std::string_view first_given(const Flags& flags, std::initializer_list<std::string_view> names) {
  return *std::find_if(names.begin(), names.end() - 1,
                       [&](std::string_view name) { return flags.has(name); });
}

void read_llama3(ModelChanges& changes, RotaryConfig& rotary) {
  const Flags& flags = changes.flags;
  if (!flags.has("--use-rope-scaling") && !rotary.llama3) {
    return changes.findings.idle_without("--use-rope-scaling", {"--rope-scaling-factor"});
  }
  Llama3Scaling scaling = rotary.llama3.value_or(Llama3Scaling{});
  take_part(flags, "--rope-scaling-factor", scaling.factor);
  take_part(flags, kOriginalPositions, scaling.original_positions);
  changes.set(
      first_given(flags, {"--rope-scaling-factor", kOriginalPositions, "--use-rope-scaling"}),
      rotary.llama3, std::optional(scaling));
}

/// Megatron's YaRN ignores these flags and that of transformers does not, so either reading would
/// surprise someone.
void refuse_beside_yarn(const Flags& flags, Findings& findings) {
  const auto refuse = [&](std::string_view flag) {
    findings.problem(
        "{} does not go with --position-embedding-type yarn, beside which Megatron ignores it; "
        "remove it (a loaded model keeps its own setting)",
        flag);
  };
  if (flags.has("--rotary-percent") && flags.real("--rotary-percent") != 1.0)
    refuse("--rotary-percent");
  if (flags.has("--rotary-interleaved")) refuse("--rotary-interleaved");
}

/// `yarn` with the changes that the flags ask for.
YarnScaling with_yarn_flags(YarnScaling yarn, const Flags& flags, Findings& findings) {
  const double factor_before = yarn.factor;
  take_part(flags, "--rotary-scaling-factor", yarn.factor);
  take_part(flags, kOriginalPositions, yarn.original_positions);
  take_part(flags, "--yarn-beta-fast", yarn.beta_fast);
  take_part(flags, "--yarn-beta-slow", yarn.beta_slow);
  findings.at_most_one_of(
      {"--yarn-correction-range-round-to-int", "--no-yarn-correction-range-round-to-int"});
  if (flags.has("--yarn-correction-range-round-to-int")) yarn.whole_pairs = true;
  if (flags.has("--no-yarn-correction-range-round-to-int")) yarn.whole_pairs = false;
  if (yarn.factor != factor_before || flags.has("--mscale") || flags.has("--mscale-all-dim")) {
    yarn.amplitude = yarn_amplitude(yarn.factor, *flags.real("--mscale")) /
                     yarn_amplitude(yarn.factor, *flags.real("--mscale-all-dim"));
  }
  return yarn;
}

std::string_view first_yarn_flag(const Flags& flags, std::string_view type_flag) {
  return first_given(flags, {"--rotary-scaling-factor", kOriginalPositions, "--yarn-beta-fast",
                             "--yarn-beta-slow", "--mscale", "--mscale-all-dim", type_flag});
}

void read_yarn(ModelChanges& changes, RotaryConfig& rotary) {
  constexpr std::string_view kType = "--position-embedding-type";
  const Flags& flags = changes.flags;
  if (flags.has(kType) ? flags.text(kType) != "yarn" : !rotary.yarn) {
    changes.findings.idle_without(
        "--position-embedding-type yarn",
        {"--rotary-scaling-factor", "--mscale", "--mscale-all-dim", "--yarn-beta-fast",
         "--yarn-beta-slow", "--no-yarn-correction-range-round-to-int"});
    return changes.set(kType, rotary.yarn, {});
  }
  if (flags.has(kType)) refuse_beside_yarn(flags, changes.findings);
  changes.set(
      first_yarn_flag(flags, kType), rotary.yarn,
      std::optional(with_yarn_flags(rotary.yarn.value_or(YarnScaling{}), flags, changes.findings)));
}

/// Latent attention multiplies its scores by the square of YaRN's amplitude for --mscale-all-dim,
/// under either --rope-type.
void read_latent_scale(ModelChanges& changes, double factor, bool amplitude_changes) {
  constexpr std::string_view kAllChannels = "--mscale-all-dim";
  const Flags& flags = changes.flags;
  ModelSpec& model = changes.model;
  if (flags.has("--softmax-scale")) return;
  if (!flags.has(kAllChannels)) {
    if (!amplitude_changes || !model.attention_scale) return;
    return changes.findings.missing(
        kAllChannels,
        "the loaded model's scores have a scale that may follow from its YaRN settings");
  }
  const double plain = std::pow(static_cast<double>(model.head_size), -0.5);
  const double amplitude = yarn_amplitude(factor, *flags.real(kAllChannels));
  const double wanted = plain * amplitude * amplitude;
  if (std::abs(model.attention_scale.value_or(plain) - wanted) > 1e-9 * wanted)
    changes.set(kAllChannels, model.attention_scale, std::optional(wanted));
}

/// Latent attention has YaRN by default, though with the default factor that changes nothing.
void read_latent_yarn(ModelChanges& changes, RotaryConfig& rotary) {
  constexpr std::string_view kType = "--rope-type";
  const Flags& flags = changes.flags;
  Findings& findings = changes.findings;
  const std::optional<YarnScaling> before = rotary.yarn;
  const YarnScaling yarn = with_yarn_flags(before.value_or(YarnScaling{}), flags, findings);
  const bool plain = flags.text(kType) == "rope";
  std::optional<YarnScaling> wanted;
  if (plain) {
    findings.idle_without("--rope-type yarn", {"--mscale", "--yarn-beta-fast", "--yarn-beta-slow",
                                               "--no-yarn-correction-range-round-to-int"});
    if (!flags.has("--mscale-all-dim"))
      findings.idle_without("--rope-type yarn", {"--rotary-scaling-factor"});
    if (flags.text("--position-embedding-type") == "yarn")
      findings.problem("--position-embedding-type yarn contradicts --rope-type rope; keep one");
  } else if (before || yarn.factor != 1) {
    wanted = yarn;
  }
  if (!plain && flags.has("--rotary-percent") && flags.real("--rotary-percent") != 1.0) {
    findings.problem(
        "--rotary-percent needs --rope-type rope, since Megatron ignores it beside YaRN");
  }
  if (wanted && changes.saved == nullptr &&
      yarn != YarnScaling{.factor = yarn.factor, .amplitude = yarn.amplitude}) {
    findings.warn(
        "YaRN's original positions, betas and rounding follow their flags here, while Megatron's "
        "latent attention keeps their defaults");
  }
  changes.set(plain ? kType : first_yarn_flag(flags, kType), rotary.yarn, wanted);
  const auto strength = [](const std::optional<YarnScaling>& scaling) {
    return scaling ? std::pair(scaling->factor, scaling->amplitude) : std::pair(1.0, 1.0);
  };
  read_latent_scale(changes, yarn.factor, strength(rotary.yarn) != strength(before));
}

void read_long_rope(ModelChanges& changes, RotaryConfig& rotary, int64_t positions) {
  const Flags& flags = changes.flags;
  const std::string_view flag = first_given(
      flags, {"--longrope-long-factors", "--longrope-short-factors", kOriginalPositions});
  if (flag == kOriginalPositions && !rotary.long_rope) return;
  LongRopeScaling scaling = rotary.long_rope.value_or(LongRopeScaling{});
  take_part(flags, "--longrope-long-factors", scaling.long_factors);
  take_part(flags, "--longrope-short-factors", scaling.short_factors);
  take_part(flags, kOriginalPositions, scaling.original_positions);
  if (scaling.short_factors.empty()) scaling.short_factors.assign(scaling.long_factors.size(), 1);
  if (!rotary.long_rope) {
    const double growth =
        static_cast<double>(positions) / static_cast<double>(scaling.original_positions);
    scaling.amplitude = long_rope_amplitude(growth, scaling.original_positions);
  }
  changes.set(flag, rotary.long_rope, std::optional(scaling));
}

void read_dynamic(ModelChanges& changes, RotaryConfig& rotary) {
  const Flags& flags = changes.flags;
  if (!flags.has("--dynamic-rope-factor") && !rotary.dynamic) return;
  DynamicScaling scaling = rotary.dynamic.value_or(DynamicScaling{});
  take_part(flags, "--dynamic-rope-factor", scaling.factor);
  take_part(flags, kOriginalPositions, scaling.original_positions);
  changes.set(first_given(flags, {"--dynamic-rope-factor", kOriginalPositions}), rotary.dynamic,
              std::optional(scaling));
}

/// The layers with a window turn the same channels as the others.
void read_window_rotary(ModelChanges& changes) {
  constexpr std::string_view kFlag = "--window-rotary-base";
  ModelSpec& model = changes.model;
  if (!changes.flags.has(kFlag) && !model.window_rotary) return;
  RotaryConfig rotary = model.window_rotary.value_or(RotaryConfig{});
  take_part(changes.flags, kFlag, rotary.base);
  if (changes.flags.has(kFlag)) changes.set(kFlag, model.window_rotary, std::optional(rotary));
  if (!model.window_rotary) return;
  model.window_rotary->percent = model.rotary.percent;
  model.window_rotary->interleaved = model.rotary.interleaved;
}

}  // namespace

void read_rotary(ModelChanges& changes, int64_t seq_length) {
  ModelSpec& model = changes.model;
  if (!turns_channels(model)) {
    return changes.findings.idle_without(
        "--position-embedding-type rope",
        {"--rotary-base", "--rotary-percent", "--rotary-interleaved",
         "--rotary-seq-len-interpolation-factor", "--use-rope-scaling", "--no-rope-freq",
         "--window-rotary-base", "--rotary-scaling-factor", "--longrope-long-factors",
         "--longrope-short-factors", "--dynamic-rope-factor", kOriginalPositions});
  }
  RotaryConfig& rotary = model.rotary;
  changes.take("--rotary-base", rotary.base);
  changes.take("--rotary-percent", rotary.percent);
  changes.take("--rotary-interleaved", rotary.interleaved, true);
  changes.take("--rotary-seq-len-interpolation-factor", rotary.interpolation);
  read_llama3(changes, rotary);
  model.latent ? read_latent_yarn(changes, rotary) : read_yarn(changes, rotary);
  read_long_rope(changes, rotary, model.max_positions > 0 ? model.max_positions : seq_length);
  read_dynamic(changes, rotary);
  if (!rotary.llama3 && !rotary.yarn && !rotary.long_rope && !rotary.dynamic) {
    changes.findings.idle_without("a rotary scaling", {kOriginalPositions});
  }
  read_window_rotary(changes);
}

void refuse_unused_rotary(ModelChanges& changes) {
  const ModelSpec& model = changes.model;
  if (!turns_channels(model) || !model.window_rotary || model.attention_window == 0 ||
      !model.layers_without_window.empty() || model.window_rotary == model.rotary) {
    return;
  }
  const auto refuse = [&](std::string_view flag) {
    changes.findings.problem(
        "{} would have no effect, since every layer has a window and so takes only "
        "--window-rotary-base; remove one of the two, or give --window-attn-skip-freq",
        flag);
  };
  if (changes.flags.text("--position-embedding-type") == "yarn")
    refuse("--position-embedding-type yarn");
  for (const char* flag :
       {"--rotary-base", "--rotary-seq-len-interpolation-factor", "--use-rope-scaling",
        "--rope-scaling-factor", "--rotary-scaling-factor", "--longrope-long-factors",
        "--longrope-short-factors", "--dynamic-rope-factor"}) {
    if (changes.flags.has(flag)) refuse(flag);
  }
}

}  // namespace bevatron
