#pragma once

#include <simdjson.h>

#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

// What the readers of JSON records say about one that does not parse.

namespace bevatron {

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
  fail("{} is not valid JSON: {}; mend or remove it", excerpt(record), reason_for(error));
}

}  // namespace bevatron
