#include "config/flags/flag_table.h"

#include <algorithm>
#include <unordered_map>

#include "config/flags/words.h"

namespace bevatron {
namespace {

void add_honoured(std::vector<FlagSpec>& table, std::span<const FlagGroup> groups) {
  for (const FlagGroup& group : groups) {
    for (FlagSpec spec : group.flags) {
      spec.group = group.title;
      if (spec.commands.empty()) spec.commands = group.commands;
      // What `generate` shares with `eval` is about the model, and how it runs.
      if (spec.commands.contains(Command::generate) && spec.commands.contains(Command::eval)) {
        spec.commands.insert(Command::chat);
        spec.commands.insert(Command::serve);
      }
      // `plan` reads all flags of a training run, but for those that it has entries of its own for.
      const auto is_plans_own = [&](const FlagSpec& other) {
        return other.commands.contains(Command::plan) &&
               (other.name == spec.name || other.aliases == spec.name);
      };
      if (spec.commands.contains(Command::train) && std::ranges::none_of(table, is_plans_own)) {
        spec.commands.insert(Command::plan);
      }
      table.push_back(spec);
    }
  }
}

constexpr ValueType kAnyWords = takes::text("").counted(0, 1 << 30);

/// The name of "--name=rest", and the rest from its "=" on.
std::pair<std::string_view, std::string_view> cut_at_equals(std::string_view word) {
  const size_t equals = std::min(word.find('='), word.size());
  return {word.substr(0, equals), word.substr(equals)};
}

void add_idle(std::vector<FlagSpec>& table, std::span<const ForeignFlags> entries) {
  // A value that nothing reads may also be absent, as it is where a script's variable is empty.
  constexpr ValueType kOneWord = kAnyWords.counted(0, 1);
  for (const ForeignFlags& entry : entries) {
    for (const std::string_view word : split_words(entry.names)) {
      const auto [name, values] = cut_at_equals(word);
      const ValueType with_values = values == "=" ? kOneWord : kAnyWords;
      table.push_back({.name = name,
                       .type = values.empty() ? takes::kNothing : with_values,
                       .help = entry.reason,
                       .commands = entry.commands,
                       .treatment = Treatment::no_effect});
    }
  }
}

void add_refused(std::vector<FlagSpec>& table) {
  for (const RefusedFlags& entry : refused_flags()) {
    for (const std::string_view word : split_words(entry.names)) {
      const auto [name, neutral] = cut_at_equals(word);
      table.push_back({.name = name,
                       .type = kAnyWords,
                       .help = entry.reason,
                       .preset = neutral.substr(neutral.empty() ? 0 : 1),
                       .commands = entry.commands,
                       .treatment = Treatment::refused,
                       .without = entry.without});
    }
  }
}

std::vector<FlagSpec> gather_table() {
  std::vector<FlagSpec> table;
  for (const auto groups :
       {plan_flags(), tool_flags(), serving_flags(), engine_flags(), model_flags(), expert_flags(),
        vision_flags(), data_flags(), image_data_flags(), retro_flags(), training_flags(),
        objective_flags(), adapter_flags(), execution_flags(), sharding_flags(), output_flags()}) {
    add_honoured(table, groups);
  }
  add_honoured(table, validation_batch_flags());
  add_honoured(table, retrieval_flags());
  add_idle(table, no_effect_flags());
  add_idle(table, dormant_flags());
  add_refused(table);
  return table;
}

/// The entries that answer to each name or alias, in the table's order.
using FlagIndex = std::unordered_map<std::string, std::vector<const FlagSpec*>>;

FlagIndex index_table() {
  FlagIndex index;
  for (const FlagSpec& spec : flag_table()) {
    index[with_dashes(spec.name)].push_back(&spec);
    for (const std::string_view alias : split_words(spec.aliases))
      index[with_dashes(alias)].push_back(&spec);
  }
  return index;
}

}  // namespace

const std::vector<FlagSpec>& flag_table() {
  static const std::vector<FlagSpec> table = gather_table();
  return table;
}

const FlagSpec* find_flag(std::string_view spelling, Command command) {
  static const FlagIndex index = index_table();
  const auto entries = index.find(with_dashes(spelling));
  if (entries == index.end()) return nullptr;
  const FlagSpec* found = nullptr;
  for (const FlagSpec* spec : entries->second) {
    if (spec->commands.contains(command)) return spec;
    if (found == nullptr || spec->commands.contains(Command::train)) found = spec;
  }
  return found;
}

const RefusedChoices* find_refused_choice(std::string_view name, std::string_view value) {
  const auto is_value = [&](std::string_view other) { return equal_ignoring_case(other, value); };
  for (const RefusedChoices& entry : refused_choices()) {
    if (std::ranges::count(split_words(entry.names), name) > 0 &&
        std::ranges::any_of(split_words(entry.values, "|"), is_value)) {
      return &entry;
    }
  }
  return nullptr;
}

}  // namespace bevatron
