#pragma once

#include <string_view>

#include "data/images/image.h"

namespace bevatron {

/// What comes before the EXIF data in a JPEG segment.
inline constexpr std::string_view kExifHeader{"Exif\0\0", 6};

/// EXIF's orientation, from 1 (upright) to 8. Data that are damaged or have none give 1.
int exif_orientation(std::string_view exif);

/// Turns and mirrors stored pixels as `orientation` says.
Image upright(Image stored, int orientation);

}  // namespace bevatron
