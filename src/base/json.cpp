#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text.h"

namespace bevatron {
namespace {

// Copying or printing a value recurses, so depth is bounded before anything is built.
void check_depth(std::string_view text, std::string_view origin) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (in_string) {
      at += letter == '\\' ? 1 : 0;
      in_string = letter != '"';
    } else if (letter == '"') {
      in_string = true;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kMaxJsonDepth) {
      fail("{} nests more than {} levels deep; is it the right file?", origin, kMaxJsonDepth);
    }
  }
}

/// Python writes Infinity and NaN, which JSON lacks. They become the largest double and "nan".
std::string without_python_numbers(std::string_view text) {
  std::string plain;
  bool in_string = false;
  for (size_t at = 0; at < text.size();) {
    const std::string_view rest = text.substr(at);
    if (!in_string && (rest.starts_with("Infinity") || rest.starts_with("NaN"))) {
      plain += rest[0] == 'I' ? "1.7976931348623157e308" : "\"nan\"";
      at += rest[0] == 'I' ? 8 : 3;
      continue;
    }
    const size_t step = in_string && rest[0] == '\\' ? 2 : 1;
    in_string ^= rest[0] == '"';
    plain += rest.substr(0, step);
    at += step;
  }
  return plain;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view origin) {
  check_depth(text, origin);
  try {
    return Json::parse(without_python_numbers(text));
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();  // "[json.exception.KIND.ID] REASON"
    fail("{} is not valid JSON: {}", origin, what.substr(what.find("] ") + 2, 300));
  }
}

Json read_json_file(const Path& path, int64_t max_bytes) {
  return parse_json(read_text_file(path, max_bytes), path.string());
}

std::string json_quoted(std::string_view bytes) {
  return Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace bevatron
