#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bevatron {

/// The non-empty runs between any of the `separators`.
std::vector<std::string_view> split_words(std::string_view text, std::string_view separators = " ");

std::string join_words(std::span<const std::string> words, std::string_view separator = " ");

bool equal_ignoring_case(std::string_view left, std::string_view right);

/// The candidate that `typed` most likely stands for. There must be at least one.
std::string_view nearest_word(std::string_view typed, std::span<const std::string_view> candidates);

}  // namespace bevatron
