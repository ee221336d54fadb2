#pragma once

#include <cstdint>
#include <string>

#include "base/files.h"

namespace bevatron {

/// A text file as UTF-8, however an editor saved it: a byte-order mark is dropped, UTF-16 is
/// converted and CRLF becomes LF.
std::string read_text_file(const Path& path, int64_t max_bytes);

}  // namespace bevatron
