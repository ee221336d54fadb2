#include <algorithm>

#include "base/error.h"
#include "base/standard_output.h"
#include "cli/commands/commands.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"
#include "launch/shell_words.h"

namespace bevatron {
namespace {

std::vector<const FlagSpec*> flags_of(const CommandSpec& command) {
  std::vector<const FlagSpec*> specs;
  for (const FlagSpec& spec : flag_table()) {
    if (spec.treatment == Treatment::honoured && spec.commands.contains(command.command)) {
      specs.push_back(&spec);
    }
  }
  return specs;
}

std::string spaced(std::string_view choices) {
  std::string text(choices);
  std::ranges::replace(text, '|', ' ');
  return text;
}

/// The words that may follow a command whose usage begins as "a|b".
std::string operand_choices(const CommandSpec& command) {
  const std::string_view first = command.arguments.substr(0, command.arguments.find(' '));
  return first.find('|') == std::string_view::npos ? "" : spaced(first);
}

std::string_view first_sentence(std::string_view help) {
  return help.substr(0, std::min(help.find(". "), help.find_last_not_of('.') + 1));
}

// Where nothing matches, `-o default` offers file names.
constexpr std::string_view kBash = R"(_bevatron() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} flags='' choices=''
  case ${{COMP_WORDS[1]}} in
{flags}  esac
  case "${{COMP_WORDS[1]}} ${{COMP_WORDS[COMP_CWORD - 1]}}" in
{choices}  esac
  if ((COMP_CWORD == 1)); then
    choices='{commands} help --help --version'
  elif [[ $word == -* ]]; then
    choices="$flags --help --help-all"
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}}
complete -o default -F _bevatron bevatron
)";

std::string bash_script() {
  std::string flags;
  std::string choices;
  std::vector<std::string> names;
  for (const CommandSpec& command : kCommands) {
    names.emplace_back(command.name);
    const auto offer = [&](std::string_view after, const std::string& words) {
      if (words.empty()) return;
      choices += fmt::format("    '{} {}') choices='{}' ;;\n", command.name, after, words);
    };
    offer(command.name, operand_choices(command));
    std::vector<std::string> own;
    for (const FlagSpec* spec : flags_of(command)) {
      own.emplace_back(spec->name);
      if (spec->type.kind == ValueKind::choice) offer(spec->name, spaced(spec->type.placeholder));
    }
    flags += fmt::format("    {}) flags='{}' ;;\n", command.name, join_words(own));
  }
  return fmt::format(kBash, fmt::arg("flags", flags), fmt::arg("choices", choices),
                     fmt::arg("commands", join_words(names)));
}

std::string zsh_argument(const FlagSpec& spec) {
  std::string help;
  for (const char letter : first_sentence(spec.help)) {
    if (letter == '[' || letter == ']' || letter == ':') help += '\\';
    help += letter;
  }
  std::string text = fmt::format("*{}[{}]", spec.name, help);
  switch (spec.type.kind) {
    case ValueKind::toggle: return text;
    case ValueKind::choice:
      return fmt::format("{}:value:({})", text, spaced(spec.type.placeholder));
    case ValueKind::path: return text + ":path:_files";
    default: return text + ":value: ";
  }
}

constexpr std::string_view kZsh = R"(#compdef bevatron
_bevatron() {{
  if ((CURRENT == 2)); then
    local -a names=({commands})
    _describe command names
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
{cases}  esac
}}
if [[ $funcstack[1] == _bevatron ]]; then _bevatron "$@"; else compdef _bevatron bevatron; fi
)";

std::string zsh_script() {
  std::vector<std::string> names;
  std::string cases;
  for (const CommandSpec& command : kCommands) {
    names.push_back(fmt::format("{}:{}", command.name, command.summary));
    const std::string operands = operand_choices(command);
    std::vector<std::string> arguments{operands.empty() ? "*:file:_files"
                                                        : fmt::format("1:word:({})", operands)};
    for (const FlagSpec* spec : flags_of(command)) arguments.push_back(zsh_argument(*spec));
    cases += fmt::format("    {}) _arguments {} ;;\n", command.name, join_for_shell(arguments));
  }
  return fmt::format(kZsh, fmt::arg("commands", join_for_shell(names)), fmt::arg("cases", cases));
}

std::string fish_script() {
  std::string text;
  const auto add = [&](std::string_view condition, std::vector<std::string> words) {
    words.insert(words.begin(), {"complete", "-c", "bevatron", "-n", std::string(condition)});
    text += join_for_shell(words) + "\n";
  };
  for (const CommandSpec& command : kCommands) {
    add("__fish_use_subcommand",
        {"-f", "-a", std::string(command.name), "-d", std::string(command.summary)});
    const std::string inside = fmt::format("__fish_seen_subcommand_from {}", command.name);
    if (const std::string operands = operand_choices(command); !operands.empty()) {
      add(inside, {"-f", "-a", operands});
    }
    for (const FlagSpec* spec : flags_of(command)) {
      std::vector<std::string> words{"-l", std::string(spec->name.substr(2)), "-d",
                                     std::string(first_sentence(spec->help))};
      const ValueKind kind = spec->type.kind;
      if (kind != ValueKind::toggle) words.emplace_back(kind == ValueKind::path ? "-r" : "-x");
      if (kind == ValueKind::choice)
        words.insert(words.end(), {"-a", spaced(spec->type.placeholder)});
      add(inside, words);
    }
  }
  return text;
}

}  // namespace

int run_completion(const std::vector<std::string>& words) {
  const std::string shell = join_words(words);
  if (shell != "bash" && shell != "zsh" && shell != "fish") {
    fail<UsageError>("`bevatron completion` takes one of bash, zsh and fish{}",
                     shell.empty() ? "" : ", not " + shell);
  }
  print_result(shell == "bash" ? bash_script() : shell == "zsh" ? zsh_script() : fish_script());
  return 0;
}

}  // namespace bevatron
