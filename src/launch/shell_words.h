#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bevatron {

/// Splits at white space, with a shell's quotes and backslashes but none of its expansions. An
/// unclosed quote is a UsageError that names `origin`.
std::vector<std::string> split_like_shell(std::string_view text, std::string_view origin);

/// `word` as a shell would need it typed.
std::string quote_for_shell(std::string_view word);

std::string join_for_shell(std::span<const std::string> words);

}  // namespace bevatron
