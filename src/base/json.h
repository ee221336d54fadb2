#pragma once

// Headers take Json by reference and include only this; the full <nlohmann/json.hpp> is slow to
// compile, so it belongs in the few .cpp files that read or write fields.
#include <nlohmann/json_fwd.hpp>

#include <string>
#include <string_view>

#include "base/files.h"

namespace bevatron {

using Json = nlohmann::json;
/// For writing: members keep their order. Adding one by its key searches all the others.
using OrderedJson = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 128;
/// Parsed values take up to thirty times their text, so each kind of file has a limit. This one
/// suits settings; files that list tokens or tensors are given a larger one.
inline constexpr int64_t kMaxSettingsBytes = int64_t{8} << 20;

/// Parses `text`. An error names `origin` (a file, or a part of one), the line and the column.
Json parse_json(std::string_view text, std::string_view origin);
Json read_json_file(const Path& path, int64_t max_bytes = kMaxSettingsBytes);

/// The place of the quote that closes the string in which `at` lies, or npos.
size_t find_closing_quote(std::string_view json, size_t at);
/// The length of the string, bare word or single mark that `json` begins with.
size_t first_lexeme_size(std::string_view json);

enum class JsonSpacing {
  none,    ///< {"a":[1,2]}
  spaces,  ///< {"a": [1, 2]}
  lines,   ///< Indented by two spaces.
};

/// Doubles survive exactly, and those that are not finite become null.
std::string json_text(const OrderedJson& value, JsonSpacing spacing = JsonSpacing::spaces);
/// A number for a stored file, where one that is not finite is the string "inf", "-inf" or "nan".
OrderedJson stored_number(double value);
/// `bytes` as a JSON string, quotes included. What is not UTF-8 becomes U+FFFD.
std::string json_quoted(std::string_view bytes);

}  // namespace bevatron
