#pragma once

#include <optional>

#include "base/files.h"
#include "config/flags/flags.h"

namespace bevatron {

/// `inspect` of an image or of Energon data: the exit status, or nothing if `path` is neither.
std::optional<int> inspect_images(const Flags& flags, const Path& path);

}  // namespace bevatron
