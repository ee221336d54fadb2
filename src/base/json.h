#pragma once

// Headers take Json by reference and include only this; the full <nlohmann/json.hpp> is slow to
// compile, so it belongs in the few .cpp files that read or write fields.
#include <nlohmann/json_fwd.hpp>

#include <string_view>

#include <string>
#include "base/files.h"

namespace bevatron {

using Json = nlohmann::json;

inline constexpr int kMaxJsonDepth = 128;
/// Parsed values take up to thirty times their text, so each kind of file has a limit. This one
/// suits settings; files that list tokens or tensors are given a larger one.
inline constexpr int64_t kMaxSettingsBytes = int64_t{8} << 20;

/// Parses `text`. An error names `origin` (a file, or a part of one), the line and the column.
Json parse_json(std::string_view text, std::string_view origin);
Json read_json_file(const Path& path, int64_t max_bytes = kMaxSettingsBytes);

/// `bytes` as a JSON string, quotes included. What is not UTF-8 becomes U+FFFD.
std::string json_quoted(std::string_view bytes);

}  // namespace bevatron
