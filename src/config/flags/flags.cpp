#include "config/flags/flags.h"

#include <algorithm>

#include "base/error.h"
#include "config/flags/flag_table.h"
#include "config/flags/suggestions.h"
#include "config/flags/words.h"

namespace bevatron {
namespace {

std::string as_typed(std::string_view spelling, const std::vector<std::string>& values) {
  std::string text(spelling);
  for (const std::string& value : values) text += " " + (value.empty() ? "''" : value);
  return text;
}

bool is_neutral(const FlagSpec& spec, const std::vector<std::string>& values) {
  if (values.size() != 1) return false;
  return std::ranges::any_of(split_words(spec.preset, "|"), [&](std::string_view neutral) {
    const auto number = parse_real(neutral);
    return number ? parse_real(values[0]) == number : equal_ignoring_case(values[0], neutral);
  });
}

struct FlagRefusal {
  std::string reason;
  std::string_view without;
};

/// Nothing unless the flag, or one of these values of it, is refused.
std::optional<FlagRefusal> refusal_of(const FlagSpec& spec, std::string_view spelling,
                                      const std::vector<std::string>& values) {
  if (spec.treatment == Treatment::refused && !is_neutral(spec, values)) {
    const std::string accepted =
        spec.preset.empty() ? "" : fmt::format(" (only {} is accepted)", spec.preset);
    return FlagRefusal{std::string(spec.help) + accepted, spec.without};
  }
  if (spec.type.kind != ValueKind::choice) return std::nullopt;
  for (const std::string& value : values) {
    if (parse_value(spec.type, value).fault.empty()) continue;
    if (const RefusedChoices* choice = find_refused_choice(with_dashes(spelling), value))
      return FlagRefusal{std::string(choice->reason), choice->without};
  }
  return std::nullopt;
}

std::string wrong_command(const FlagSpec& spec, std::string_view spelling, Command command) {
  const auto owner = std::ranges::find_if(
      kCommands, [&](const CommandSpec& other) { return spec.commands.contains(other.command); });
  return fmt::format("{} is a flag of `bevatron {}`, not of `bevatron {}`", spelling, owner->name,
                     spec_of(command).name);
}

/// Rewrites `values` in their canonical spelling, and returns what is wrong with them.
std::string check_values(const FlagSpec& spec, std::string_view spelling,
                         std::vector<std::string>& values) {
  const ValueType& type = spec.type;
  const std::string typed = as_typed(spelling, values);
  if (std::ssize(values) > type.max_words) return fmt::format("{}: it takes no value", typed);
  if (std::ssize(values) < type.min_words) {
    return fmt::format("{} lacks a value; write {} {}", typed, spelling, type.placeholder);
  }
  for (std::string& value : values) {
    ParsedValue parsed = parse_value(type, value);
    if (!parsed.fault.empty()) {
      return fmt::format("{}: {} {}", typed, type.max_words > 1 ? "'" + value + "'" : "the value",
                         parsed.fault);
    }
    value = std::move(parsed.canonical);
  }
  return "";
}

}  // namespace

Flags::Flags(Command command, std::vector<std::string> words)
    : command_(command), words_(std::move(words)) {
  std::string_view last_flag = spec_of(command).name;
  for (size_t at = 0; at < words_.size();) {
    const std::string& word = words_[at];
    if (is_flag(word)) {
      last_flag = word;
      at = read_flag(at);
      continue;
    }
    if (command == Command::inspect || command == Command::report || command == Command::finetune ||
        (command == Command::retro && at == 0)) {
      operands_.push_back(word);
    } else if (word.starts_with('-') && find_flag("-" + word, command) != nullptr) {
      problems_.push_back(fmt::format("unknown flag {0}; did you mean -{0}?", word));
    } else {
      problems_.push_back(
          fmt::format("unexpected word '{}' after {}; remove it, or quote a value that has spaces",
                      word, last_flag));
    }
    ++at;
  }
  // Only now, since a later repeat replaces a bad value too.
  for (const Given& entry : given_) {
    if (!entry.fault.empty()) problems_.push_back(entry.fault);
  }
}

size_t Flags::read_flag(size_t at) {
  const std::string_view word = words_[at++];
  const size_t equals = word.find('=');
  const std::string_view spelling = word.substr(0, equals);
  const FlagSpec* spec = find_flag(spelling, command_);

  std::vector<std::string> values;
  if (equals != std::string_view::npos) values.emplace_back(word.substr(equals + 1));
  while (at < words_.size() && !is_flag(words_[at]) &&
         (spec == nullptr || std::ssize(values) < spec->type.max_words)) {
    values.push_back(words_[at++]);
  }

  if (spec == nullptr) {
    const std::string advice = advice_on_unknown_flag(spelling, command_);
    problems_.push_back(
        fmt::format("unknown flag {}{}{}", spelling, advice.empty() ? "" : "; ", advice));
    unknown_.push_back({.spelling = std::string(spelling), .is_mistake = !advice.empty()});
  } else if (!spec->commands.contains(command_) && !spec->commands.contains(Command::train)) {
    // Every command takes the flags of a training run, so that one list can serve them all.
    problems_.push_back(wrong_command(*spec, spelling, command_));
  } else {
    record(*spec, spelling, std::move(values));
  }
  return at;
}

void Flags::record(const FlagSpec& spec, std::string_view spelling,
                   std::vector<std::string> values) {
  const std::optional<FlagRefusal> refusal = refusal_of(spec, spelling, values);
  std::string fault =
      refusal ? fmt::format("{} is refused: {}", as_typed(spelling, values), refusal->reason)
              : check_values(spec, spelling, values);
  std::erase_if(given_, [&](const Given& entry) { return entry.spec == &spec; });
  given_.push_back({&spec, std::string(spelling), std::move(values), std::move(fault)});
}

std::vector<Flags::Obstacle> Flags::obstacles() const {
  std::vector<Obstacle> all;
  for (const Given& entry : given_) {
    if (const auto refusal = refusal_of(*entry.spec, entry.spelling, entry.values))
      all.push_back({entry.spelling, refusal->without});
  }
  for (const Obstacle& unknown : unknown_) {
    if (std::ranges::count(all, unknown.spelling, &Obstacle::spelling) == 0) all.push_back(unknown);
  }
  return all;
}

const FlagSpec& Flags::spec_named(std::string_view name) const {
  const FlagSpec* spec = find_flag(name, command_);
  require(spec != nullptr, "the flag asked for is in the table");
  return *spec;
}

const Flags::Given* Flags::find(std::string_view name) const {
  const FlagSpec& spec = spec_named(name);
  const auto entry = std::ranges::find(given_, &spec, &Given::spec);
  return entry != given_.end() && spec.commands.contains(command_) ? &*entry : nullptr;
}

bool Flags::has(std::string_view name) const {
  const Given* entry = find(name);
  return entry != nullptr && entry->fault.empty();
}

bool Flags::overrides(std::string_view name) const {
  return has("--overrides") && has(name) && find(name) > find("--overrides");
}

bool Flags::is_faulty(std::string_view name) const {
  const Given* entry = find(name);
  return entry != nullptr && !entry->fault.empty();
}

std::optional<int64_t> Flags::integer(std::string_view name) const {
  return parse_integer(text(name));
}

std::optional<double> Flags::real(std::string_view name) const { return parse_real(text(name)); }

std::string Flags::text(std::string_view name) const { return join_words(list(name)); }

double Flags::number(std::string_view name) const {
  const ValueType& type = spec_named(name).type;
  if (type.max_words == 0) return has(name) ? 1 : 0;
  return type.kind == ValueKind::choice ? choice_index(name) : real(name).value();
}

int Flags::choice_index(std::string_view name) const {
  const std::vector<std::string_view> choices = split_words(spec_named(name).type.placeholder, "|");
  const auto chosen = std::ranges::find(choices, text(name));
  require(chosen != choices.end(), "a flag that is read as an enum has a value");
  return static_cast<int>(chosen - choices.begin());
}

std::vector<std::string> Flags::list(std::string_view name) const {
  if (has(name)) return find(name)->values;
  const std::vector<std::string_view> preset = split_words(spec_named(name).preset);
  return {preset.begin(), preset.end()};
}

}  // namespace bevatron
