#pragma once

#include <string>
#include <string_view>

namespace bevatron {

/// `bytes` as a JSON string, quotes included. What is not UTF-8 becomes U+FFFD.
std::string json_quoted(std::string_view bytes);

}  // namespace bevatron
