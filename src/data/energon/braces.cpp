#include "data/energon/braces.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/error.h"
#include "base/numbers.h"
#include "base/text.h"

namespace bevatron {
namespace {

constexpr size_t kMaxPatternBytes = 4096;

std::optional<int64_t> whole_number(std::string_view digits) {
  uint32_t value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (error != std::errc() || end != digits.end()) return std::nullopt;
  return value;
}

/// At most one more than the limit.
std::vector<std::string> numbers_between(std::string_view from, std::string_view to) {
  const auto first = whole_number(from);
  const auto last = whole_number(to);
  if (!first || !last) return {};
  const auto is_padded = [](std::string_view word) { return word.size() > 1 && word[0] == '0'; };
  const size_t width = is_padded(from) || is_padded(to) ? std::max(from.size(), to.size()) : 1;
  const int64_t step = *first <= *last ? 1 : -1;
  std::vector<std::string> words;
  for (int64_t number = *first; number != *last + step && words.size() <= kMaxExpandedNames;
       number += step) {
    words.push_back(fmt::format("{:0{}}", number, width));
  }
  return words;
}

/// None if `inside` is neither a range nor a list.
std::vector<std::string> alternatives(std::string_view inside) {
  if (inside.find(',') == inside.npos) {
    const size_t dots = inside.find("..");
    if (dots == inside.npos) return {};
    return numbers_between(inside.substr(0, dots), inside.substr(dots + 2));
  }
  std::vector<std::string> words(1);
  for (const char letter : inside) {
    if (letter == ',') {
      words.emplace_back();
    } else {
      words.back() += letter;
    }
  }
  return words;
}

}  // namespace

std::vector<std::string> expand_braces(std::string_view pattern) {
  if (pattern.size() > kMaxPatternBytes) fail("{} is too long for a name", excerpt(pattern));
  std::vector<std::string> names(1);
  for (std::string_view rest = pattern; !rest.empty();) {
    const size_t close = rest.starts_with('{') ? rest.find('}') : rest.npos;
    std::vector<std::string> words;
    if (close != rest.npos) words = alternatives(rest.substr(1, close - 1));
    const std::string_view used = rest.substr(0, words.empty() ? rest.find('{', 1) : close + 1);
    if (words.empty()) words.emplace_back(used);
    rest.remove_prefix(used.size());

    if (names.size() * words.size() > kMaxExpandedNames) {
      fail("{} stands for more than {} names", excerpt(pattern), kMaxExpandedNames);
    }
    if (names.size() * words.size() * pattern.size() > kMaxExpandedBytes) {
      fail("{} stands for more than {} of names", excerpt(pattern),
           format_bytes(kMaxExpandedBytes));
    }
    if (words.size() == 1) {
      for (std::string& name : names) name += words.front();
      continue;
    }
    std::vector<std::string> longer;
    for (const std::string& name : names) {
      for (const std::string& word : words) longer.push_back(name + word);
    }
    names = std::move(longer);
  }
  return names;
}

}  // namespace bevatron
