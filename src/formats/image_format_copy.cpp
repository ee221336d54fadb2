#include "formats/image_format_copy.h"

#include <nlohmann/json.hpp>

#include "checkpoint/folders.h"
#include "checkpoint/settings.h"

namespace bevatron {
namespace {

constexpr const char* kFileName = "image_format.json";
/// Version 1 has no `resizing`, and is still written for a format without it.
constexpr int64_t kVersion = 2;

}  // namespace

void write_image_format_copy(const ImageFormat& format, const Path& folder) {
  const OrderedJson json{{"format_version", format.resizing ? kVersion : 1},
                         {"image_format", settings_json(format)}};
  write_durably(folder / kFileName, json_text(json, JsonSpacing::lines) + '\n');
}

std::optional<ImageFormat> find_image_format_copy(const Path& folder) {
  if (!is_present(folder / kFileName)) return std::nullopt;
  const JsonField json = JsonField::read(folder / kFileName);
  if (json["format_version"].as<int64_t>() > kVersion) {
    json["format_version"].refuse("reading that version needs a newer bevatron");
  }
  return parse_image_format(json["image_format"]);
}

}  // namespace bevatron
