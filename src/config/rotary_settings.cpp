#include <algorithm>

#include "config/flags/value_type.h"
#include "config/model_changes.h"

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
  const YarnScaling before = rotary.yarn.value_or(YarnScaling{});
  YarnScaling yarn = before;
  take_part(flags, "--rotary-scaling-factor", yarn.factor);
  take_part(flags, kOriginalPositions, yarn.original_positions);
  take_part(flags, "--yarn-beta-fast", yarn.beta_fast);
  take_part(flags, "--yarn-beta-slow", yarn.beta_slow);
  changes.findings.at_most_one_of(
      {"--yarn-correction-range-round-to-int", "--no-yarn-correction-range-round-to-int"});
  if (flags.has("--yarn-correction-range-round-to-int")) yarn.whole_pairs = true;
  if (flags.has("--no-yarn-correction-range-round-to-int")) yarn.whole_pairs = false;
  if (yarn.factor != before.factor || flags.has("--mscale") || flags.has("--mscale-all-dim")) {
    yarn.amplitude = yarn_amplitude(yarn.factor, *flags.real("--mscale")) /
                     yarn_amplitude(yarn.factor, *flags.real("--mscale-all-dim"));
  }
  changes.set(first_given(flags, {"--rotary-scaling-factor", kOriginalPositions, "--yarn-beta-fast",
                                  "--yarn-beta-slow", "--mscale", "--mscale-all-dim", kType}),
              rotary.yarn, std::optional(yarn));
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
  if (model.positions != PositionKind::rotary) {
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
  read_yarn(changes, rotary);
  read_long_rope(changes, rotary, model.max_positions > 0 ? model.max_positions : seq_length);
  read_dynamic(changes, rotary);
  if (!rotary.llama3 && !rotary.yarn && !rotary.long_rope && !rotary.dynamic) {
    changes.findings.idle_without("a rotary scaling", {kOriginalPositions});
  }
  read_window_rotary(changes);
}

void refuse_unused_rotary(ModelChanges& changes) {
  const ModelSpec& model = changes.model;
  if (model.positions != PositionKind::rotary || !model.window_rotary ||
      model.attention_window == 0 || !model.layers_without_window.empty() ||
      model.window_rotary == model.rotary) {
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
