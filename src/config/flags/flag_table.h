#pragma once

// Every flag that bevatron knows. The entries are in table/; parsing, --help and flags.md
// all come from them.

#include <span>
#include <string_view>
#include <vector>

#include "config/flags/command.h"
#include "config/flags/value_type.h"

namespace bevatron {

enum class Treatment { honoured, no_effect, refused };

struct FlagSpec {
  std::string_view name;
  ValueType type;
  std::string_view help;     ///< For a flag that is not honoured, the reason.
  std::string_view preset;   ///< The default; for a refused flag, the one value that is accepted.
  std::string_view aliases;  ///< Separated by spaces.
  CommandSet commands{};     ///< Those that use it. In a FlagGroup, empty means the group's.
  bool per_rank = false;     ///< The ranks of one job may differ in it.
  Treatment treatment = Treatment::honoured;
  std::string_view group;
  std::string_view without;  ///< For a refused flag, what a run does if it is left out.

  template <class T>
  constexpr FlagSpec with(T FlagSpec::* field, T value) const {
    FlagSpec copy = *this;
    copy.*field = value;
    return copy;
  }
  constexpr FlagSpec by_default(std::string_view value) const {
    return with(&FlagSpec::preset, value);
  }
  constexpr FlagSpec also(std::string_view names) const { return with(&FlagSpec::aliases, names); }
  constexpr FlagSpec used_by(CommandSet users) const { return with(&FlagSpec::commands, users); }
  constexpr FlagSpec local() const { return with(&FlagSpec::per_rank, true); }
};

constexpr FlagSpec flag(std::string_view name, ValueType type, std::string_view help) {
  return {name, type, help};
}

constexpr FlagSpec toggle(std::string_view name, std::string_view help) {
  return {name, takes::kNothing, help};
}

/// Honoured flags under one heading.
struct FlagGroup {
  std::string_view title;
  CommandSet commands;
  std::span<const FlagSpec> flags;
};

/// Flags of other trainers that share a reason for having no effect.
struct ForeignFlags {
  /// Separated by spaces. "--name" is a switch, "--name=" takes a value, and "--name=..." a list.
  std::string_view names;
  std::string_view reason;
  CommandSet commands = CommandSet::all();
};

/// Flags of other trainers that share a reason for being refused.
struct RefusedFlags {
  /// Separated by spaces. "--name=a|b" is accepted with one of those values, which change nothing.
  std::string_view names;
  std::string_view reason;
  std::string_view without;  ///< What a run does if they are left out.
  CommandSet commands = CommandSet::all();
};

/// Values that Megatron has for honoured flags, and bevatron lacks.
struct RefusedChoices {
  std::string_view names;   ///< Separated by spaces.
  std::string_view values;  ///< "a|b"
  std::string_view reason;
  std::string_view without;
};

/// They have no effect on a dense model, and are refused with experts.
inline constexpr std::string_view kDeepSpeedExpertFlags =
    "--moe-loss-coeff= --moe-train-capacity-factor= --moe-eval-capacity-factor= "
    "--moe-min-capacity= --disable-moe-token-dropping --expert-interval= --topk= --mlp-type=";

std::span<const FlagGroup> plan_flags();
std::span<const FlagGroup> tool_flags();
std::span<const FlagGroup> serving_flags();
std::span<const FlagGroup> model_flags();
std::span<const FlagGroup> expert_flags();
std::span<const FlagGroup> vision_flags();
std::span<const FlagGroup> data_flags();
std::span<const FlagGroup> image_data_flags();
std::span<const FlagGroup> retro_flags();
std::span<const FlagGroup> training_flags();
std::span<const FlagGroup> validation_batch_flags();
std::span<const FlagGroup> adapter_flags();
std::span<const FlagGroup> objective_flags();
std::span<const FlagGroup> sharding_flags();
std::span<const FlagGroup> engine_flags();
std::span<const FlagGroup> execution_flags();
std::span<const FlagGroup> output_flags();
std::span<const FlagGroup> retrieval_flags();
std::span<const ForeignFlags> no_effect_flags();
std::span<const ForeignFlags> dormant_flags();
std::span<const RefusedFlags> refused_flags();
std::span<const RefusedChoices> refused_choices();

/// All of the above as one list, in the order of the help. Two entries share a name only if no
/// command uses both.
const std::vector<FlagSpec>& flag_table();

/// The entry with that name or alias, in which '_' and '-' are alike: the one that `command` uses,
/// else the one that `train` uses, else any. Null if there is none.
const FlagSpec* find_flag(std::string_view spelling, Command command);

/// Null unless that value of the flag is one of refused_choices().
const RefusedChoices* find_refused_choice(std::string_view name, std::string_view value);

}  // namespace bevatron
