#pragma once

#include <simdjson.h>

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "base/text.h"

// What the readers of JSON records say about one that does not parse.

namespace bevatron {

[[noreturn]] inline void fail_encoding() {
  fail("the text is not UTF-8; convert the file, as with `iconv -f WINDOWS-1252 -t UTF-8`");
}

inline std::string_view reason_for(simdjson::error_code error) {
  switch (error) {
    case simdjson::UNCLOSED_STRING: return "a string is not closed";
    case simdjson::UNESCAPED_CHARS: return "a string holds a raw tab or other control character";
    case simdjson::STRING_ERROR: return "a string has a bad escape, or half a surrogate pair";
    case simdjson::DEPTH_ERROR: return "it nests more than 1,024 levels deep";
    case simdjson::NUMBER_ERROR: return "a number is malformed";
    default: return "a bracket, comma or quote is missing or out of place";
  }
}

[[noreturn]] inline void fail_parsing(std::string_view record, simdjson::error_code error) {
  if (error == simdjson::UTF8_ERROR) fail_encoding();
  fail("{} is not valid JSON: {}; mend or remove it", excerpt(record), reason_for(error));
}

/// The length of the string, bare word or single mark that `json` begins with.
inline size_t first_lexeme_size(std::string_view json) {
  size_t size = std::clamp<size_t>(json.find_first_of("\"{}[],: \t\r\n"), 1, json.size());
  if (json[0] != '"') return size;
  while (size < json.size() && json[size] != '"') size += json[size] == '\\' ? 2 : 1;
  return std::min(size + 1, json.size());
}

}  // namespace bevatron
