#include "base/text.h"

namespace bevatron {

std::string read_text_file(const Path& path, int64_t max_bytes) {
  return read_file(path, max_bytes);
}

}  // namespace bevatron
