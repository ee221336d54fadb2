#pragma once

#include "data/images/image.h"

namespace bevatron {

/// The bicubic resize of Pillow 12, to the last bit.
Image resize(const Image& image, int64_t width, int64_t height);

/// The middle `width` x `height` of the image, after resizing it in proportion just to cover that.
Image resize_and_crop(const Image& image, int64_t width, int64_t height);

}  // namespace bevatron
