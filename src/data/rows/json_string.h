#pragma once

#include <string>
#include <string_view>

namespace bevatron {

/// Appends `utf8` as a JSON string. It is inline for the plug-in, which links no code of ours.
inline void append_json_string(std::string_view utf8, std::string& json) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  json += '"';
  size_t copied = 0;
  for (size_t at = 0; at < utf8.size(); ++at) {
    const auto byte = static_cast<unsigned char>(utf8[at]);
    if (byte >= ' ' && byte != '"' && byte != '\\') continue;
    json.append(utf8, copied, at - copied) += '\\';
    copied = at + 1;
    if (byte >= ' ' || byte == '\n') {
      json += byte == '\n' ? 'n' : utf8[at];
    } else {
      json += {'u', '0', '0', kDigits[byte / 16], kDigits[byte % 16]};
    }
  }
  json.append(utf8, copied) += '"';
}

}  // namespace bevatron
