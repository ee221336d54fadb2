#include "config/flags/help.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/error.h"
#include "config/flags/flag_table.h"
#include "config/flags/introductions.h"
#include "config/flags/words.h"

namespace bevatron {
namespace {

constexpr size_t kLineWidth = 100;
constexpr size_t kHelpColumn = 36;
constexpr size_t kLongestInlineChoices = 30;

/// Adds the words of `text` to `line`, continuing at kHelpColumn on further lines.
std::string wrap(std::string line, std::string_view text) {
  std::string lines;
  for (const std::string_view word : split_words(text)) {
    const bool starts_text = word.data() == text.data();
    const bool fits =
        starts_text ? line.size() + 2 <= kHelpColumn : line.size() + 1 + word.size() <= kLineWidth;
    if (!fits) {
      lines += line + "\n";
      line.clear();
    }
    line.resize(line.size() < kHelpColumn ? kHelpColumn : line.size() + 1, ' ');
    line += word;
  }
  return lines + line + "\n";
}

/// "a, b, c", with `quote` around each.
std::string listed(std::string_view words, std::string_view separators, std::string_view quote) {
  std::string text;
  for (const std::string_view word : split_words(words, separators)) {
    text += fmt::format("{0}{1}{2}{1}", text.empty() ? "" : ", ", quote, word);
  }
  return text;
}

bool has_long_choices(const FlagSpec& spec) {
  return spec.type.kind == ValueKind::choice &&
         spec.type.placeholder.size() > kLongestInlineChoices;
}

std::string synopsis(const FlagSpec& spec) {
  if (spec.type.kind == ValueKind::toggle) return std::string(spec.name);
  return fmt::format("{} {}", spec.name, has_long_choices(spec) ? "NAME" : spec.type.placeholder);
}

std::string description(const FlagSpec& spec, std::string_view quote) {
  std::string text(spec.help);
  if (has_long_choices(spec)) {
    text += fmt::format(" One of {}.", listed(spec.type.placeholder, "|", quote));
  }
  if (!spec.aliases.empty()) text += fmt::format(" Also {}.", listed(spec.aliases, " ", quote));
  return text;
}

std::string users_of(const FlagSpec& spec) {
  std::vector<std::string> names;
  for (const CommandSpec& command : kCommands) {
    if (spec.commands.contains(command.command)) names.emplace_back(command.name);
  }
  return join_words(names, ", ");
}

/// Puts the flags that a sentence names in backticks, and escapes what would end a table's cell.
std::string as_markdown(std::string_view sentence) {
  std::string text;
  for (const std::string_view word : split_words(sentence)) {
    if (!text.empty()) text += ' ';
    const size_t end = word.find_last_not_of(".,;:") + 1;
    text += word.starts_with("--") ? fmt::format("`{}`{}", word.substr(0, end), word.substr(end))
                                   : std::string(word);
  }
  for (size_t at = text.find('|'); at != std::string::npos; at = text.find('|', at + 2)) {
    text.insert(at, "\\");
  }
  return text;
}

std::string idle_table(std::span<const ForeignFlags> entries) {
  std::string text = "| Flags | Reason |\n|---|---|\n";
  for (const ForeignFlags& entry : entries) {
    text +=
        fmt::format("| {} | {} |\n", listed(entry.names, " =.", "`"), as_markdown(entry.reason));
  }
  return text;
}

std::string refusal_table() {
  std::string text = "| Flags | Reason | Without them |\n|---|---|---|\n";
  const auto add = [&](const std::string& names, const auto& entry) {
    text += fmt::format("| {} | {} | {} |\n", as_markdown(names), as_markdown(entry.reason),
                        as_markdown(entry.without));
  };
  for (const RefusedFlags& entry : refused_flags()) add(listed(entry.names, " ", "`"), entry);
  for (const RefusedChoices& entry : refused_choices())
    add(listed(entry.names, " ", "`") + " with " + listed(entry.values, "|", "`"), entry);
  return text;
}

const Introduction* introduction_to(Command command) {
  const auto found =
      std::ranges::find(introductions(), spec_of(command).name, &Introduction::command);
  return found != introductions().end() ? &*found : nullptr;
}

std::string usage_and_examples(Command command) {
  const CommandSpec& about = spec_of(command);
  std::string text =
      fmt::format("Usage: bevatron {} {}\n\n{}.\n", about.name, about.arguments, about.summary);
  if (const Introduction* introduction = introduction_to(command)) {
    text += "\nExamples:\n";
    for (const std::string_view line : split_words(introduction->examples, "\n"))
      text += fmt::format("  {}\n", line);
  }
  return text;
}

std::string help_entry(const FlagSpec& spec) {
  const std::string preset = spec.preset.empty() ? "" : fmt::format(" Default: {}.", spec.preset);
  return wrap("  " + synopsis(spec), description(spec, "") + preset);
}

constexpr std::string_view kReferenceIntroduction =
    R"(<!-- Generated from src/config/flags/table/ by `bevatron help --markdown > docs/reference/flags.md`. -->

# Flags

The flags are Megatron-LM's, with its defaults. `bevatron COMMAND --help-all` lists those of one command.

- `--name value` and `--name=value` are the same, and so are `_` and `-` inside a name. As in Megatron, names cannot be abbreviated.
- If a flag is repeated, the last one counts. A list takes the words up to the next flag.
- Numbers are spelled as in Python: `146_484_375` is a whole number, and `1e6` only a real one.
- Every command accepts the flags of `train`, and names those that it does not use.
- All invalid settings are reported together, with exit status 2, before anything is allocated or written.

A flag of Megatron-LM or one of its forks is honoured, [accepted with no effect](#accepted-with-no-effect) or
[refused](#refused). One that would change the maths is never ignored. [deepspeed.md](deepspeed.md) covers DeepSpeed's
file.
)";

}  // namespace

std::string program_help() {
  std::string text =
      "Usage: bevatron COMMAND [FLAGS]\n\n"
      "Trains transformer language models, with Megatron's flags and data.\n\n"
      "Examples:\n"
      "  bevatron finetune HuggingFaceTB/SmolLM2-135M-Instruct data.jsonl --save tuned\n"
      "  bevatron generate --load tuned --prompt 'Name three rivers.'\n"
      "  bevatron run pretrain.sh\n\n"
      "Commands:\n";
  for (const CommandSpec& command : kCommands) {
    text += fmt::format("  {:<12}{}\n", command.name, command.summary);
  }
  return text +
         "\n`bevatron COMMAND --help` has examples and flags, and `bevatron --version` prints the "
         "version.\nExit status: 0 done, or saved and stopped on request; 2 bad flags; 1 anything "
         "else.\n";
}

std::string command_help(Command command) {
  const Introduction* introduction = introduction_to(command);
  if (introduction == nullptr || introduction->flags.empty()) return complete_help(command);
  std::string text = usage_and_examples(command) + "\nCommon flags:\n";
  for (const std::string_view name : split_words(introduction->flags)) {
    const FlagSpec* spec = find_flag(name, command);
    require(spec != nullptr, "the help names a flag that does not exist");
    text += help_entry(*spec);
  }
  if (command == Command::finetune) {
    return text +
           "\nIt chooses the rate, batch, epochs and length that you leave out, and prints them. "
           "It also\ntakes the flags of `train`, which `bevatron train --help-all` lists.\n";
  }
  return text +
         fmt::format("\n`bevatron {} --help-all` lists every flag.\n", introduction->command);
}

std::string complete_help(Command command) {
  std::string text = usage_and_examples(command);
  std::string_view group;
  for (const FlagSpec& spec : flag_table()) {
    if (spec.treatment != Treatment::honoured || !spec.commands.contains(command)) continue;
    if (spec.group != group) text += fmt::format("\n{}:\n", group = spec.group);
    text += help_entry(spec);
  }
  if (command == Command::finetune)
    text += "\nIt also takes the flags of `train`, which `bevatron train --help-all` lists.\n";
  if (group.empty()) return text;
  return text +
         "\n`bevatron help --markdown` also lists other trainers' flags that have no "
         "effect or are refused.\n";
}

std::string flag_reference() {
  std::string text(kReferenceIntroduction);
  std::string_view group;
  for (const FlagSpec& spec : flag_table()) {
    if (spec.treatment != Treatment::honoured) continue;
    if (spec.group != group) {
      text += fmt::format("\n## {}\n\n| Flag | Default | Meaning | Used by |\n|---|---|---|---|\n",
                          group = spec.group);
    }
    text += fmt::format("| {} | {} | {} | {} |\n", as_markdown("`" + synopsis(spec) + "`"),
                        spec.preset, as_markdown(description(spec, "`")), users_of(spec));
  }
  return text +
         "\n## Accepted with no effect\n\nThose that are given are listed once at start-up.\n\n" +
         idle_table(no_effect_flags()) +
         "\nThese set up something that is refused, or that Megatron's `pretrain_gpt.py` never "
         "runs.\n\n" +
         idle_table(dormant_flags()) +
         "\n## Refused\n\nA flag shown as `--name=value` is accepted with that value, which "
         "changes nothing.\n\n" +
         refusal_table();
}

}  // namespace bevatron
