#include "data/images/decode.h"

#include "base/error.h"
#include "data/images/codecs.h"
#include "data/images/orientation.h"

namespace bevatron {

Image allocate_image(int64_t width, int64_t height) {
  if (width > kMaxImageSide || height > kMaxImageSide || width * height > kMaxImagePixels) {
    fail("the image has {} x {} pixels, past the limit of {} in all and {} a side; scale it down",
         width, height, format_count(kMaxImagePixels), format_count(kMaxImageSide));
  }
  return {width, height};
}

void blend_on_white(std::span<const uint8_t> rgba, Image& image) {
  const uint8_t* from = rgba.data();
  for (int64_t y = 0; y < image.height(); ++y) {
    uint8_t* to = image.at(y);
    for (int64_t x = 0; x < image.width(); ++x, from += 4) {
      const unsigned alpha = from[3];
      for (int channel = 0; channel < Image::kChannels; ++channel) {
        *to++ = static_cast<uint8_t>((from[channel] * alpha + 255 * (255 - alpha) + 127) / 255);
      }
    }
  }
}

std::optional<std::string_view> image_extension(std::string_view bytes) {
  if (bytes.starts_with("\xFF\xD8\xFF")) return "jpg";
  if (bytes.starts_with("\x89PNG\r\n\x1A\n")) return "png";
  if (bytes.size() >= 12 && bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP") {
    return "webp";
  }
  return std::nullopt;
}

Image decode_image(std::string_view bytes) {
  if (bytes.empty()) fail("the image file is empty");
  const auto kind = image_extension(bytes);
  if (!kind) fail("the image is not JPEG, PNG or WebP; convert it to one of them");
  StoredImage stored = kind == "jpg"   ? decode_jpeg(bytes)
                       : kind == "png" ? decode_png(bytes)
                                       : decode_webp(bytes);
  return upright(std::move(stored.pixels), stored.orientation);
}

Image read_image(const Path& path) {
  const std::string bytes = read_file(path, kMaxImageFileBytes);
  try {
    return decode_image(bytes);
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace bevatron
