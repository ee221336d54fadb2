#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bevatron {

/// The non-empty runs between any of the `separators`.
std::vector<std::string_view> split_words(std::string_view text, std::string_view separators = " ");

std::string join_words(std::span<const std::string> words, std::string_view separator = " ");

/// As in argparse, a word with a space in its name is a value, whatever it starts with.
bool is_flag(std::string_view word);

/// Whether two names are equal if '_' and '-' are.
bool same_spelling(std::string_view left, std::string_view right);

/// With '-' in place of each '_'.
std::string with_dashes(std::string_view spelling);

bool equal_ignoring_case(std::string_view left, std::string_view right);

/// The candidate that `typed` most likely stands for: one that it misspells or abbreviates. Nothing
/// if none is near.
std::optional<std::string_view> nearest_word(std::string_view typed,
                                             std::span<const std::string_view> candidates);

/// "; did you mean WORD?" for that candidate, or nothing.
std::string did_you_mean(std::string_view typed, std::span<const std::string_view> candidates);

}  // namespace bevatron
