#pragma once

#include <optional>

#include "data/images/image_format.h"

// The formats of other trainers cannot hold all of an ImageFormat, so it lies beside their files.

namespace bevatron {

void write_image_format_copy(const ImageFormat& format, const Path& folder);
std::optional<ImageFormat> find_image_format_copy(const Path& folder);

}  // namespace bevatron
