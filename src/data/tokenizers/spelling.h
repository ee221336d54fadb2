#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// How vocabularies write bytes as printable text.

namespace bevatron {

/// SentencePiece's sign for a space, U+2581.
inline constexpr std::string_view kSpaceMark = "\xE2\x96\x81";

/// GPT-2's printable character for a byte.
std::string byte_level_spelling(uint8_t byte);
/// Undoes that for each character of `token`; a token that is spelled otherwise stays as it is.
std::string bytes_of_byte_level(std::string_view token);

/// "<0x0A>"
std::string byte_piece(uint8_t byte);
/// Turns space marks into spaces and, with `byte_fallback`, a byte piece into its byte.
std::string bytes_of_piece(std::string_view piece, bool byte_fallback);

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

struct Character {
  int32_t code_point;  ///< -1 for a byte that begins no valid UTF-8 character.
  size_t size;
};
/// `text` must not be empty.
Character first_character(std::string_view text);

/// Python's str.strip.
std::string_view trimmed(std::string_view text);

}  // namespace bevatron
