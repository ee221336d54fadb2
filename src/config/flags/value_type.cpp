#include "config/flags/value_type.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <cstdlib>

#include "config/flags/words.h"

namespace bevatron {
namespace {

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

/// `word` without what Python allows and from_chars does not. Empty if an underscore is misplaced.
std::string plain_spelling(std::string_view word) {
  const std::vector<std::string_view> trimmed = split_words(word, " \t\r\n");
  if (trimmed.size() != 1) return "";
  word = trimmed[0];
  if (word.starts_with('+') && !word.starts_with("+-")) word.remove_prefix(1);
  std::string plain;
  for (size_t at = 0; at < word.size(); ++at) {
    if (word[at] != '_') {
      plain += word[at];
    } else if (at == 0 || at + 1 == word.size() || !is_digit(word[at - 1]) ||
               !is_digit(word[at + 1])) {
      return "";
    }
  }
  return plain;
}

std::string range_fault(const ValueType& type, double value) {
  if (type.excludes_min ? value <= type.min : value < type.min) {
    return fmt::format("must be {} {}", type.excludes_min ? "above" : "at least", type.min);
  }
  if (type.excludes_max ? value >= type.max : value > type.max) {
    return fmt::format("must be {} {}", type.excludes_max ? "below" : "at most", type.max);
  }
  return "";
}

ParsedValue parse_whole_number(const ValueType& type, std::string_view word) {
  if (const auto value = parse_integer(word)) {
    return {std::to_string(*value), range_fault(type, static_cast<double>(*value))};
  }
  const auto real = parse_real(word);
  if (!real || !std::isfinite(*real) || *real != std::floor(*real)) {
    return {.fault = "must be a whole number"};
  }
  if (std::string fault = range_fault(type, *real); !fault.empty()) return {.fault = fault};
  return {.fault = fmt::format("must be a whole number; write it as {:.0f}", *real)};
}

ParsedValue parse_choice(const ValueType& type, std::string_view word) {
  std::string choices;
  for (const std::string_view choice : split_words(type.placeholder, "|")) {
    if (equal_ignoring_case(word, choice)) return {.canonical = std::string(choice)};
    choices += fmt::format("{}{}", choices.empty() ? "" : ", ", choice);
  }
  return {.fault = "is not supported; choose one of " + choices};
}

}  // namespace

std::optional<int64_t> parse_integer(std::string_view word) {
  const std::string plain = plain_spelling(word);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(plain.data(), plain.data() + plain.size(), value);
  if (error != std::errc{} || end != plain.data() + plain.size()) return std::nullopt;
  return value;
}

std::optional<double> parse_real(std::string_view word) {
  const std::string plain = plain_spelling(word);
  double value = 0;
  const auto [end, error] = std::from_chars(plain.data(), plain.data() + plain.size(), value);
  if (error == std::errc::invalid_argument || end != plain.data() + plain.size()) {
    return std::nullopt;
  }
  // Like Python, strtod rounds what is out of range to zero or infinity.
  return error == std::errc{} ? value : std::strtod(plain.c_str(), nullptr);
}

ParsedValue parse_value(const ValueType& type, std::string_view word) {
  switch (type.kind) {
    case ValueKind::integer: return parse_whole_number(type, word);
    case ValueKind::choice: return parse_choice(type, word);
    case ValueKind::real: {
      const auto value = parse_real(word);
      if (!value || !std::isfinite(*value)) return {.fault = "must be a finite number"};
      return {fmt::format("{}", *value), range_fault(type, *value)};
    }
    case ValueKind::path:
      return {std::string(word), word.empty() ? "must not be empty; is a variable unset?" : ""};
    default: return {.canonical = std::string(word)};
  }
}

}  // namespace bevatron
