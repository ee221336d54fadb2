#include "data/tokenizers/spelling.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "base/text.h"

namespace bevatron {
namespace {

// Visible Latin-1 characters stand for themselves, and the other 68 bytes for U+0100 onwards.
struct ByteAlphabet {
  std::array<int32_t, 256> character{};
  std::array<int32_t, 256 + 68> byte{};

  constexpr ByteAlphabet() {
    byte.fill(-1);
    for (int32_t value = 0, next = 256; value < 256; ++value) {
      const bool visible = (value > ' ' && value <= '~') || (value > 0xA0 && value != 0xAD);
      character[value] = visible ? value : next++;
      byte[character[value]] = value;
    }
  }
};
constexpr ByteAlphabet kAlphabet;

/// Python's str.isspace, which Jinja's trim goes by.
bool is_python_space(int32_t code_point) {
  if (code_point < 0) return false;
  const utf8proc_property_t& property = *utf8proc_get_property(code_point);
  return property.category == UTF8PROC_CATEGORY_ZS ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_B ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

}  // namespace

std::string byte_level_spelling(uint8_t byte) {
  std::string text;
  append_utf8(kAlphabet.character[byte], text);
  return text;
}

std::string bytes_of_byte_level(std::string_view token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const auto [code_point, size] = first_character(rest);
    if (code_point < 0 || code_point >= std::ssize(kAlphabet.byte) ||
        kAlphabet.byte[code_point] < 0) {
      return std::string(token);
    }
    bytes += static_cast<char>(kAlphabet.byte[code_point]);
    rest.remove_prefix(size);
  }
  return bytes;
}

std::string byte_piece(uint8_t byte) { return fmt::format("<0x{:02X}>", byte); }

std::string bytes_of_piece(std::string_view piece, bool byte_fallback) {
  uint8_t byte = 0;
  if (byte_fallback && piece.size() == 6 && piece.starts_with("<0x") && piece.ends_with('>') &&
      std::from_chars(&piece[3], &piece[5], byte, 16).ptr == &piece[5]) {
    return {static_cast<char>(byte)};
  }
  return replace_all(piece, kSpaceMark, " ");
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = text.find(from); at != text.npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

Character first_character(std::string_view text) {
  int32_t code_point = -1;
  const auto size = utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()),
                                     std::ssize(text), &code_point);
  return size > 0 ? Character{code_point, static_cast<size_t>(size)} : Character{-1, 1};
}

std::string_view trimmed(std::string_view text) {
  while (!text.empty() && is_python_space(first_character(text).code_point)) {
    text.remove_prefix(first_character(text).size);
  }
  while (!text.empty()) {
    size_t last = text.size() - 1;
    while (last > 0 && text.size() - last < 3 && (text[last] & 0xC0) == 0x80) --last;
    const Character character = first_character(text.substr(last));
    if (last + character.size != text.size() || !is_python_space(character.code_point)) break;
    text.remove_suffix(character.size);
  }
  return text;
}

}  // namespace bevatron
