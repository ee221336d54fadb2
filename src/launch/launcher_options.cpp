#include "launch/launcher_options.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "config/flags/value_type.h"
#include "config/flags/words.h"

namespace bevatron {
namespace {

bool is_listed(std::string_view name, std::string_view list) {
  return std::ranges::any_of(split_words(list),
                             [&](std::string_view entry) { return same_spelling(entry, name); });
}

int value_count(const OptionSyntax& syntax, std::string_view name) {
  if (is_listed(name, syntax.with_two_values)) return 2;
  if (is_listed(name, syntax.with_value)) return 1;
  return name.size() == 1 || is_listed(name, syntax.without_value) ? 0 : syntax.otherwise;
}

/// Where a shell variable was empty, the next option or the file is there in place of the value.
bool may_be_value(const OptionSyntax& syntax, std::string_view word) {
  const bool is_short_option = word.size() > 1 && word[0] == '-' &&
                               std::isalpha(static_cast<unsigned char>(word[1])) != 0 &&
                               word.find(' ') == std::string_view::npos;
  return !is_flag(word) && !is_short_option && !(syntax.runs_python_file && word.ends_with(".py"));
}

}  // namespace

LauncherOptions::LauncherOptions(const OptionSyntax& syntax, std::span<const std::string> words)
    : program_(syntax.program) {
  size_t& at = length_;
  while (at < words.size() && words[at].size() > 1 && words[at].starts_with('-')) {
    const std::string& word = words[at++];
    if (word == "--") break;
    std::string name = word.substr(word.starts_with("--") ? 2 : 1);
    std::optional<std::string> attached;
    if (syntax.has_short_options && !word.starts_with("--")) {
      // Of letters that share a dash, only the last can take a value.
      while (name.size() > 1 && value_count(syntax, name.substr(0, 1)) == 0) name.erase(0, 1);
      if (name.size() > 1) attached = name.substr(name[1] == '=' ? 2 : 1);
      name.resize(1);
    } else if (const size_t equals = name.find('='); equals != std::string::npos) {
      attached = name.substr(equals + 1);
      name.resize(equals);
    }
    Words values;
    while (!attached && std::ssize(values) < value_count(syntax, name) && at < words.size() &&
           may_be_value(syntax, words[at])) {
      values.push_back(words[at++]);
    }
    options_.push_back({name, attached.value_or(join_words(values, "="))});
  }
}

Words LauncherOptions::all(std::string_view names) const {
  Words values;
  for (const Option& option : options_) {
    if (is_listed(option.name, names)) values.push_back(option.value);
  }
  return values;
}

std::optional<std::string> LauncherOptions::text(std::string_view names) const {
  const Words values = all(names);
  return values.empty() ? std::nullopt : std::optional(values.back());
}

std::optional<int> LauncherOptions::number(std::string_view names, int lowest) const {
  const std::optional<std::string> value = text(names);
  if (!value) return std::nullopt;
  const size_t range = value->find_first_of(":-", 1);
  const auto number = parse_integer(range == std::string::npos ? *value : value->substr(range + 1));
  if (!number || *number < lowest || static_cast<double>(*number) > kMaxRanks) {
    if (forgives_) return std::nullopt;
    fail<UsageError>("the script gives {} --{} '{}', where a whole number from {} up belongs{}",
                     program_, split_words(names)[0], *value, lowest,
                     value->empty() ? "; one of its variables is probably unset"
                     : lowest > 0   ? "; --world-size N sets the ranks without it"
                                    : "");
  }
  return static_cast<int>(*number);
}

}  // namespace bevatron
