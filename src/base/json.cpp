#include "base/json.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"

namespace bevatron {
namespace {

// Copying or printing a value recurses, so depth is bounded before anything is built.
void check_depth(std::string_view text, std::string_view origin) {
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      at += first_lexeme_size(text.substr(at)) - 1;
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
  while (!text.empty()) {
    const std::string_view word = text.substr(0, first_lexeme_size(text));
    if (word == "Infinity" || word == "-Infinity") {
      plain.append(word[0] == '-' ? "-" : "").append("1.7976931348623157e308");
    } else {
      plain += word == "NaN" ? "\"nan\"" : word;
    }
    text.remove_prefix(word.size());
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

size_t find_closing_quote(std::string_view json, size_t at) {
  for (; (at = json.find('"', at)) != json.npos; ++at) {
    const size_t backslashes = at - 1 - json.find_last_not_of('\\', at - 1);
    if (backslashes % 2 == 0) break;
  }
  return at;
}

size_t first_lexeme_size(std::string_view json) {
  if (json[0] == '"') return std::min(find_closing_quote(json, 1), json.size() - 1) + 1;
  return std::clamp<size_t>(json.find_first_of("\"{}[],: \t\r\n"), 1, json.size());
}

std::string json_text(const OrderedJson& value, JsonSpacing spacing) {
  const int indent = spacing == JsonSpacing::none ? -1 : spacing == JsonSpacing::spaces ? 0 : 2;
  std::string text = value.dump(indent, ' ', false, OrderedJson::error_handler_t::replace);
  if (spacing == JsonSpacing::spaces) {  // Joins the lines; no string holds a raw line break.
    for (size_t at = 0; (at = text.find(",\n", at)) != text.npos;) text[++at] = ' ';
    std::erase(text, '\n');
  }
  return text;
}

OrderedJson stored_number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : fmt::format("{}", value);
}

std::string json_quoted(std::string_view bytes) { return json_text(bytes); }

}  // namespace bevatron
