#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace bevatron::jinja {

/// A stretch of a text that came from one of the caller's strings. It may be empty.
struct Mark {
  size_t begin = 0;
  size_t end = 0;
  int32_t source = 0;  ///< The caller's number for that string, or kGenerated.
};

/// The source of what a {% generation %} block wrote. Other marks lie within such a one.
inline constexpr int32_t kGenerated = -1;

/// UTF-8 that remembers where its parts came from, however a template cuts and joins it.
struct Text {
  std::string bytes;
  std::vector<Mark> marks;  ///< In the order of their ends.
  bool is_markup = false;   ///< After the `safe` filter, `+` escapes the other operand's HTML.

  static Text from_source(std::string bytes, int32_t source);

  void append(const Text& more);
  /// Between two byte offsets.
  Text slice(size_t begin, size_t end) const;
  /// Other bytes in the place of these. Each mark comes to cover them all.
  Text rewritten(std::string other) const;
};

/// The offset of each character of `text`, and then its size.
std::vector<size_t> character_offsets(std::string_view text);
bool is_space(std::string_view character);

}  // namespace bevatron::jinja
