#include "launch/run_options.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "comm/placement.h"
#include "config/flags/flag_table.h"
#include "config/flags/words.h"
#include "launch/flag_edits.h"
#include "launch/shell_words.h"

namespace bevatron {
namespace {

int read_world_size(std::string_view spelling, const std::string& value) {
  const ParsedValue parsed = parse_value(takes::integer(1, kMaxWorldSize), value);
  if (!parsed.fault.empty()) fail<UsageError>("{} {}: the value {}", spelling, value, parsed.fault);
  return static_cast<int>(*parse_integer(parsed.canonical));
}

std::vector<FlagWords> read_flag_list(std::string_view option, const std::string& text) {
  const Words words = split_like_shell(text, option);
  if (!words.empty() && !is_flag(words[0])) {
    fail<UsageError>("{0} takes flags as one quoted word, as in {0} '{1}', but got '{2}'", option,
                     option == "--set" ? "--num-layers 2 --lr 1e-3" : "--fp16 --load", text);
  }
  return group_flags(words);
}

void add_set(RunOptions& options, const std::string& text) {
  for (const FlagWords& flag : read_flag_list("--set", text)) {
    if (flag.is("--world-size") || flag.is("--nproc")) {
      options.world_size = read_world_size(flag.spelling, join_words(flag.values));
    } else {
      flag.append_to(options.set);
    }
  }
}

void add_unset(RunOptions& options, const std::string& text) {
  for (const FlagWords& flag : read_flag_list("--unset", text)) {
    options.unset.push_back(flag.spelling);
  }
}

void choose_mode(RunOptions& options, RunOptions::Mode mode) {
  if (!options.trains() && options.mode != mode) {
    fail<UsageError>("--plan and --dry-run exclude each other; keep one");
  }
  options.mode = mode;
}

[[noreturn]] void refuse_option(const std::string& name) {
  const FlagSpec* spec = find_flag(name, Command::plan);
  if (spec != nullptr) {
    fail<UsageError>(
        "{0} is no option of `bevatron run`; give it to the trainer with --set '{0}{1}'", name,
        spec->type.max_words > 0 ? " ..." : "");
  }
  constexpr auto kNames = std::to_array<std::string_view>(
      {"--plan", "--json", "--dry-run", "--set", "--unset", "--world-size", "--entry-point"});
  fail<UsageError>("unknown flag {}{}", name, did_you_mean(name, kNames));
}

}  // namespace

Words RunOptions::as_words() const {
  Words words{"--set",          join_for_shell(set),  "--unset", join_for_shell(unset),
              "--start-folder", start_folder.string()};
  if (!trains()) words.emplace_back(mode == Mode::plan ? "--plan" : "--dry-run");
  if (json) words.emplace_back("--json");
  if (world_size) words.insert(words.end(), {"--world-size", std::to_string(*world_size)});
  for (const std::string& name : entry_points) words.insert(words.end(), {"--entry-point", name});
  return words;
}

RunOptions read_run_options(std::span<const std::string> words) {
  RunOptions options;
  size_t at = 0;
  while (at < words.size() && words[at].starts_with('-') && !options.task_of) {
    const std::string& word = words[at++];
    const size_t equals = word.find('=');
    std::string name = word.substr(0, equals);
    std::ranges::replace(name, '_', '-');
    const auto value = [&] {
      if (equals != std::string::npos) return word.substr(equals + 1);
      if (at == words.size()) fail<UsageError>("{} lacks a value", name);
      return words[at++];
    };
    if (name == "--") break;
    if (name == "--help" || name == "-h" || name == "--help-all") {
      options.help = true;
    } else if (name == "--plan" || name == "--dry-run") {
      choose_mode(options, name == "--plan" ? RunOptions::Mode::plan : RunOptions::Mode::dry_run);
    } else if (name == "--json") {
      options.json = true;
    } else if (name == "--set") {
      add_set(options, value());
    } else if (name == "--unset") {
      add_unset(options, value());
    } else if (name == "--world-size" || name == "--nproc") {
      options.world_size = read_world_size(name, value());
    } else if (name == "--entry-point") {
      options.entry_points.push_back(value());
    } else if (name == "--start-folder") {
      options.start_folder = value();
    } else if (name == "--task-of") {
      options.task_of = value();
    } else {
      refuse_option(name);
    }
  }
  if (options.json && options.mode != RunOptions::Mode::plan) {
    fail<UsageError>("--json needs --plan; for a run's figures, add --set '--metrics-file FILE'");
  }
  if (options.start_folder.empty()) options.start_folder = std::filesystem::current_path();
  // Scripts tell their users to type `bash SCRIPT`.
  const bool names_shell = !options.task_of && at + 1 < words.size() &&
                           (words[at] == "bash" || words[at] == "sh") &&
                           !words[at + 1].starts_with('-');
  if (names_shell) ++at;
  options.command.assign(words.begin() + at, words.end());
  return options;
}

}  // namespace bevatron
