#include "config/flags/words.h"

#include <fmt/core.h>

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

/// Whether `typed` begins the candidate, or is some of its parts in their order, as
/// "tensor-parallel-size" is of "tensor-model-parallel-size". Both are without leading dashes.
bool abbreviates(std::string_view typed, std::string_view candidate) {
  constexpr size_t kShortestBeginning = 3;
  if (typed.size() >= kShortestBeginning && candidate.starts_with(typed)) return true;
  const std::vector<std::string_view> parts = split_words(typed, "-.");
  const std::vector<std::string_view> whole = split_words(candidate, "-.");
  size_t matched = 0;
  for (const std::string_view part : whole) {
    if (matched < parts.size() && part == parts[matched]) ++matched;
  }
  return matched == parts.size() && matched >= 2 && 2 * matched >= whole.size();
}

std::string stem_of(std::string_view word) {
  return with_dashes(word.substr(std::min(word.find_first_not_of('-'), word.size())));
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

std::string with_dashes(std::string_view spelling) {
  std::string text(spelling);
  std::ranges::replace(text, '_', '-');
  return text;
}

bool equal_ignoring_case(std::string_view left, std::string_view right) {
  return std::ranges::equal(left, right, same_letter);
}

std::optional<std::string_view> nearest_word(std::string_view typed,
                                             std::span<const std::string_view> candidates) {
  constexpr size_t kLongestCompared = 100;
  constexpr size_t kMostEdits = 3;
  constexpr size_t kLettersPerEdit = 8;
  constexpr size_t kEditCost = 1000;
  const std::string stem = stem_of(typed.substr(0, kLongestCompared));
  if (stem.size() < 3) return std::nullopt;
  const size_t allowed = std::min(1 + stem.size() / kLettersPerEdit, kMostEdits);
  std::optional<std::string_view> best;
  size_t lowest = SIZE_MAX;
  for (const std::string_view candidate : candidates) {
    const std::string other = stem_of(candidate);
    const size_t longer_by =
        std::max(stem.size(), other.size()) - std::min(stem.size(), other.size());
    const size_t edits = longer_by <= allowed ? edit_distance(stem, other) : longer_by;
    // An abbreviation is far from its word by edits, so it counts as a little worse than one.
    size_t cost = abbreviates(stem, other) ? kEditCost + longer_by : SIZE_MAX;
    if (edits <= allowed) cost = std::min(cost, kEditCost * edits);
    if (cost < lowest) best = candidate;
    lowest = std::min(lowest, cost);
  }
  return best;
}

std::string did_you_mean(std::string_view typed, std::span<const std::string_view> candidates) {
  const std::optional<std::string_view> near = nearest_word(typed, candidates);
  return near ? fmt::format("; did you mean {}?", *near) : "";
}

}  // namespace bevatron
