#pragma once

#include "data/jinja/value.h"

// Python's string methods, on texts that keep their marks.

namespace bevatron::jinja {

/// The offset of each character, and then the size.
std::vector<size_t> characters_of(Run& run, const Text& text);
/// The first offset from `from` on at which `part` stands, or npos.
size_t find_text(Run& run, std::string_view text, std::string_view part, size_t from = 0);

enum class Ends { left, right, both };
/// Without `characters`, it strips white space.
Text stripped(Run& run, const Text& text, const Text* characters, Ends ends);

/// Without a separator, it splits at white space. A negative `most` is no limit.
std::vector<Value> split_text(Run& run, const Text& text, const Text* separator, int64_t most,
                              bool from_right = false);
std::vector<Value> split_lines(Run& run, const Text& text, bool keep_ends);
Text replaced(Run& run, const Text& text, const Text& from, const Text& to, int64_t most);

enum class Case {
  lower,
  upper,
  capitalized,  ///< The first letter is upper case, and the others are lower.
  title,        ///< The same for each run of letters.
  word_starts,  ///< The same after white space, a hyphen or an opening bracket: the `title` filter.
};
Text in_case(Run& run, const Text& text, Case wanted);

/// Markup is left as it is.
Text html_escaped(Run& run, const Text& text);

}  // namespace bevatron::jinja
