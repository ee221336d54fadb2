#pragma once

#include <array>

#include "data/images/image.h"
#include "data/images/image_format.h"

namespace bevatron {

struct ImageSize {
  int64_t width = 0;
  int64_t height = 0;
};

/// The resize of Pillow 12, to the last bit.
Image resize(const Image& image, int64_t width, int64_t height,
             ResizeFilter filter = ResizeFilter::bicubic);

/// The size at which the image, in proportion, just covers `area`.
ImageSize size_to_cover(const Image& image, ImageSize area);

/// The middle `kept` of the image, after resizing it to `scaled`, which is no smaller.
Image resize_and_crop(const Image& image, ImageSize scaled, ImageSize kept, ResizeFilter filter);

/// The image in the middle of a square of its longer side.
Image pad_to_square(const Image& image, std::array<uint8_t, Image::kChannels> colour);

}  // namespace bevatron
