#pragma once

#include <span>
#include <string_view>

#include "data/images/image.h"

// The decoders behind decode_image, and what they share.

namespace bevatron {

/// Pixels in the order of the file.
struct StoredImage {
  Image pixels;
  int orientation = 1;  ///< See orientation.h.
};

StoredImage decode_jpeg(std::string_view bytes);
StoredImage decode_png(std::string_view bytes);
StoredImage decode_webp(std::string_view bytes);

/// Refuses a size past the limits of decode.h.
Image allocate_image(int64_t width, int64_t height);
/// Fills `image` from unpadded rows of red, green, blue and alpha.
void blend_on_white(std::span<const uint8_t> rgba, Image& image);

}  // namespace bevatron
