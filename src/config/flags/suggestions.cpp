#include "config/flags/suggestions.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "config/flags/flag_table.h"
#include "config/flags/other_names.h"
#include "config/flags/words.h"

namespace bevatron {
namespace {

bool takes_flag(Command command, const FlagSpec& spec) {
  return spec.commands.contains(command) ||
         (command == Command::finetune && spec.commands.contains(Command::train));
}

/// `finetune` has operands where the other commands have these flags.
std::string_view operand_for(std::string_view flag) {
  if (flag == "--load") return "MODEL";
  return flag == "--train-data" ? "DATA" : "";
}

std::string advice_on_other_name(std::string_view spelling, Command command) {
  const std::string name = with_dashes(spelling);
  for (const OtherNames& entry : other_names()) {
    if (std::ranges::count(split_words(entry.names), name) == 0) continue;
    if (entry.ours.empty()) return std::string(entry.remark);
    const FlagSpec* spec = find_flag(split_words(entry.ours).front(), command);
    if (spec == nullptr || !takes_flag(command, *spec)) continue;
    if (command == Command::finetune && !operand_for(entry.ours).empty()) {
      return fmt::format("that is {} in `bevatron finetune MODEL DATA...`",
                         operand_for(entry.ours));
    }
    return fmt::format("did you mean {}?{}{}", entry.ours, entry.remark.empty() ? "" : " ",
                       entry.remark);
  }
  return "";
}

/// A flag's name may be anything that a script passes, and the advice is pasted into a shell.
std::string in_single_quotes(std::string_view text) {
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

bool is_plain_name(std::string_view spelling) {
  return std::ranges::all_of(spelling, [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '-' ||
           letter == '_' || letter == '.';
  });
}

}  // namespace

std::string advice_on_unknown_flag(std::string_view spelling, Command command) {
  if (std::string advice = advice_on_other_name(spelling, command); !advice.empty()) return advice;
  std::vector<std::string_view> honoured;
  std::vector<std::string_view> others;
  for (const FlagSpec& spec : flag_table()) {
    if (!takes_flag(command, spec)) continue;
    std::vector<std::string_view>& names =
        spec.treatment == Treatment::honoured ? honoured : others;
    names.push_back(spec.name);
    for (const std::string_view alias : split_words(spec.aliases)) names.push_back(alias);
  }
  std::optional<std::string_view> near = nearest_word(spelling, honoured);
  if (!near) near = nearest_word(spelling, others);
  return near ? fmt::format("did you mean {}?", *near) : "";
}

std::string advice_on_obstacles(const Flags& flags) {
  if (flags.command() != Command::train && flags.command() != Command::plan) return "";
  const std::vector<Flags::Obstacle> obstacles = flags.obstacles();
  if (std::ranges::all_of(obstacles, &Flags::Obstacle::is_mistake)) return "";

  struct Change {
    std::string_view without;
    std::vector<std::string> names;
  };
  std::vector<Change> changes;
  std::vector<std::string> words;
  for (const Flags::Obstacle& obstacle : obstacles) {
    // --unset splits its value as a shell does.
    const std::string& name = obstacle.spelling;
    words.push_back(is_plain_name(name) ? name : in_single_quotes(name));
    auto change = std::ranges::find(changes, obstacle.without, &Change::without);
    if (change == changes.end()) change = changes.insert(change, {.without = obstacle.without});
    change->names.push_back(name);
  }
  std::string text = fmt::format("To run a script without {}: bevatron run --unset {} SCRIPT",
                                 words.size() == 1 ? "that flag" : "those flags",
                                 in_single_quotes(join_words(words)));
  for (const Change& change : changes) {
    text +=
        fmt::format("\n  without {}: {}", join_words(change.names, ", "),
                    change.without.empty()
                        ? "bevatron cannot tell what changes, so look it up in the script's trainer"
                        : change.without);
  }
  return text;
}

}  // namespace bevatron
