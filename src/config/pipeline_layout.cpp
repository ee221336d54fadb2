#include "config/pipeline_layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>

namespace bevatron {
namespace {

/// Far more than the deepest model on the longest pipeline needs.
constexpr size_t kMaxLayoutLetters = 100'000;

/// Replaces each "(group)*n", or else each "x*n", by n copies. Nothing if that gets too long.
std::optional<std::string> with_repeats_written(std::string_view text, bool groups) {
  const auto has_digit_at = [&](size_t at) {
    return at < text.size() && text[at] >= '0' && text[at] <= '9';
  };
  std::string written;
  for (size_t at = 0; at < text.size();) {
    size_t last = at;  // Of what may be repeated.
    if (groups) last = text[at] == '(' ? text.find_first_of("()", at + 1) : std::string_view::npos;
    const bool repeats = last < text.size() && (!groups || (text[last] == ')' && last > at + 1)) &&
                         has_digit_at(last + 2) && text[last + 1] == '*';
    if (!repeats) {
      written += text[at++];
      continue;
    }
    const std::string_view part = groups ? text.substr(at + 1, last - at - 1) : text.substr(at, 1);
    size_t copies = 0;
    for (at = last + 2; has_digit_at(at); ++at)
      copies = std::min(10 * copies + (text[at] - '0'), kMaxLayoutLetters + 1);
    if (written.size() + copies * part.size() > kMaxLayoutLetters) return std::nullopt;
    for (; copies > 0; --copies) written += part;
  }
  return written;
}

std::string fault_in_layout(const std::string& letters) {
  if (const size_t odd = letters.find_first_not_of("EtmL|"); odd != std::string::npos) {
    return fmt::format(
        "has a stray '{}'; write E, t, m and L, with | between stages, and repeat them as t*3 or "
        "(tt|)*3, without nested parentheses",
        letters[odd] >= ' ' && letters[odd] <= '~' ? letters[odd] : '?');
  }
  if (!letters.starts_with('E') || std::ranges::count(letters, 'E') != 1)
    return "must have the embedding, E, once, at the start of its first stage";
  if (!letters.ends_with('L') || std::ranges::count(letters, 'L') != 1)
    return "must have the loss, L, once, at the end of its last stage";
  if (letters.find('t', letters.find('m')) != std::string::npos)
    return "must have every layer, t, before the first depth of multi-token prediction, m";
  return "";
}

}  // namespace

WrittenLayout write_out_layout(std::string_view layout) {
  // Commas only help the eye. Scripts that pass the value through a second shell leave the rest.
  std::string bare(layout);
  std::erase_if(
      bare, [](char c) { return std::string_view(", \\'\"").find(c) != std::string_view::npos; });
  std::optional<std::string> letters = with_repeats_written(bare, /*groups=*/true);
  if (letters) letters = with_repeats_written(*letters, /*groups=*/false);
  if (!letters) return {.fault = fmt::format("stands for over {} parts", kMaxLayoutLetters)};
  WrittenLayout written{.fault = fault_in_layout(*letters)};
  if (!written.fault.empty()) return written;
  written.stages.emplace_back();
  for (const char letter : *letters) {
    if (letter == '|') {
      written.stages.emplace_back();
    } else {
      written.stages.back() += letter;
    }
  }
  return written;
}

}  // namespace bevatron
