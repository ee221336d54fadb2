#pragma once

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

bool equal_ignoring_case(std::string_view left, std::string_view right);

/// The candidate that `typed` most likely stands for. There must be at least one.
std::string_view nearest_word(std::string_view typed, std::span<const std::string_view> candidates);

}  // namespace bevatron
