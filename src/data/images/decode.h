#pragma once

#include <optional>
#include <string_view>

#include "base/files.h"
#include "data/images/image.h"

namespace bevatron {

/// A larger image is refused before it is decoded. Pillow gives up at the same count.
inline constexpr int64_t kMaxImagePixels = 178'956'970;
inline constexpr int64_t kMaxImageSide = 65'535;
inline constexpr int64_t kMaxImageFileBytes = int64_t{1} << 30;

/// "jpg", "png" or "webp", if the first 12 bytes are those of such a file.
std::optional<std::string_view> image_extension(std::string_view bytes);

/// A JPEG, PNG or WebP file as a viewer shows it: turned as its EXIF data say, with transparent
/// parts on white and 16 bits scaled to 8. An Error says what is wrong, but cannot name the file.
Image decode_image(std::string_view bytes);
Image read_image(const Path& path);

}  // namespace bevatron
