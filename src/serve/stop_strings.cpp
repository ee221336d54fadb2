#include "serve/stop_strings.h"

#include <algorithm>

namespace bevatron::serve {

size_t unfinished_size(std::string_view text, std::string_view word) {
  size_t size = std::min(text.size(), word.size());
  while (!text.ends_with(word.substr(0, size))) --size;
  return size;
}

std::string StopStrings::add(std::string_view piece) {
  if (found_) return {};
  held_ += piece;
  size_t first = std::string::npos;
  size_t kept = 0;
  for (const std::string& stop : stops_) {
    first = std::min(first, held_.find(stop));
    kept = std::max(kept, unfinished_size(held_, stop));
  }
  found_ = first != std::string::npos;
  std::string released = held_.substr(0, found_ ? first : held_.size() - kept);
  held_.erase(0, found_ ? std::string::npos : released.size());
  return released;
}

}  // namespace bevatron::serve
