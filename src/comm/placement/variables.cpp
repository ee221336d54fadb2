#include "comm/placement/variables.h"

#include <unistd.h>

#include <charconv>

#include "base/error.h"

namespace bevatron {

Environment process_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (const size_t equals = text.find('='); equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

std::optional<std::string> text_variable(const Environment& environment, std::string_view name) {
  const auto found = environment.find(name);
  if (found == environment.end() || found->second.empty()) return std::nullopt;
  return found->second;
}

std::optional<Given> number_variable(const Environment& environment, std::string_view name) {
  const std::optional<std::string> text = text_variable(environment, name);
  if (!text) return std::nullopt;
  return parse_given(*text, fmt::format("{}={}", name, *text));
}

Given parse_given(std::string_view text, std::string source) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) {
    fail<UsageError>("{}: expected a whole number, not \"{}\"", source, text);
  }
  return {value, std::move(source)};
}

void check_range(const Given& given, int lowest, int highest) {
  if (given.value < lowest || given.value > highest) {
    fail<UsageError>("{}: expected a number from {} to {}", given.source, lowest, highest);
  }
}

}  // namespace bevatron
