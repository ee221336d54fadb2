#include "launch/shell_words.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/error.h"

namespace bevatron {
namespace {

bool is_one_of(char letter, std::string_view letters) {
  return letters.find(letter) != std::string_view::npos;
}

}  // namespace

std::vector<std::string> split_like_shell(std::string_view text, std::string_view origin) {
  std::vector<std::string> words;
  bool in_word = false;
  char quote = 0;
  const auto word = [&]() -> std::string& {
    if (!std::exchange(in_word, true)) words.emplace_back();
    return words.back();
  };
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    const bool escapes = letter == '\\' && at + 1 < text.size() && quote != '\'' &&
                         (quote == 0 || is_one_of(text[at + 1], "\"\\$`\n"));
    if (escapes) {
      if (text[++at] != '\n') word() += text[at];
    } else if (quote != 0 && letter == quote) {
      quote = 0;
    } else if (quote == 0 && is_one_of(letter, "'\"")) {
      quote = letter;
      word();
    } else if (quote == 0 && is_one_of(letter, " \t\r\n")) {
      in_word = false;
    } else {
      word() += letter;
    }
  }
  if (quote != 0) fail<UsageError>("{}: a {} is never closed in: {}", origin, quote, text);
  return words;
}

std::string quote_for_shell(std::string_view word) {
  const auto is_plain = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 || is_one_of(letter, "_-+=.,:/@%");
  };
  if (!word.empty() && std::ranges::all_of(word, is_plain)) return std::string(word);
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

std::string join_for_shell(std::span<const std::string> words) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : " ") + quote_for_shell(word);
  return text;
}

}  // namespace bevatron
