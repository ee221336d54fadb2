#include "config/flags/words.h"

#include <algorithm>
#include <cctype>
#include <numeric>

namespace bevatron {
namespace {

bool same_letter(char left, char right) {
  return std::tolower(static_cast<unsigned char>(left)) ==
         std::tolower(static_cast<unsigned char>(right));
}

/// Insertions, deletions, replacements and swaps of neighbours, each counted as one.
size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> older(to.size() + 1);
  std::vector<size_t> previous(to.size() + 1);
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= from.size(); ++i) {
    older.swap(previous);
    previous.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= to.size(); ++j) {
      const size_t replaced = previous[j - 1] + (same_letter(from[i - 1], to[j - 1]) ? 0 : 1);
      row[j] = std::min({previous[j] + 1, row[j - 1] + 1, replaced});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1]) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string_view> split_words(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> words;
  for (size_t start = text.find_first_not_of(separators); start != std::string_view::npos;) {
    const size_t end = text.find_first_of(separators, start);
    words.push_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return words;
}

std::string join_words(std::span<const std::string> words, std::string_view separator) {
  std::string text;
  for (const std::string& word : words) {
    if (&word != words.data()) text += separator;
    text += word;
  }
  return text;
}

bool is_flag(std::string_view word) {
  return word.starts_with("--") && word.substr(0, word.find('=')).find(' ') == std::string::npos;
}

bool same_spelling(std::string_view left, std::string_view right) {
  const auto fold = [](char letter) { return letter == '_' ? '-' : letter; };
  return std::ranges::equal(left, right, {}, fold, fold);
}

bool equal_ignoring_case(std::string_view left, std::string_view right) {
  return std::ranges::equal(left, right, same_letter);
}

std::string_view nearest_word(std::string_view typed,
                              std::span<const std::string_view> candidates) {
  constexpr size_t kLongestCompared = 100;
  typed = typed.substr(0, kLongestCompared);
  const std::string_view stem = typed.substr(std::min(typed.find_first_not_of('-'), typed.size()));
  // An abbreviation is far from its word by edits, so it counts as a little worse than two.
  const auto cost = [&](std::string_view candidate) {
    const size_t edits = edit_distance(typed, candidate);
    const bool abbreviates = stem.size() >= 4 && candidate.find(stem) != std::string_view::npos;
    return abbreviates ? std::min(100 * edits, 200 + edits) : 100 * edits;
  };
  return *std::ranges::min_element(candidates, {}, cost);
}

}  // namespace bevatron
