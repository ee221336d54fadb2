#include "data/jinja/text.h"

#include <algorithm>

#include "data/tokenizers/spelling.h"

namespace bevatron::jinja {

Text Text::from_source(std::string bytes, int32_t source) {
  const size_t size = bytes.size();
  return {std::move(bytes), {{0, size, source}}};
}

void Text::append(const Text& more) {
  const size_t offset = bytes.size();
  bytes += more.bytes;
  for (const Mark& mark : more.marks) {
    const bool continues = !marks.empty() && marks.back().source == mark.source &&
                           marks.back().end == offset + mark.begin;
    if (continues) {
      marks.back().end = offset + mark.end;
    } else {
      marks.push_back({offset + mark.begin, offset + mark.end, mark.source});
    }
  }
}

Text Text::slice(size_t begin, size_t end) const {
  Text part{.bytes = bytes.substr(begin, end - begin), .is_markup = is_markup};
  for (const Mark& mark : marks) {
    const size_t first = std::max(mark.begin, begin);
    const size_t last = std::min(mark.end, end);
    const bool keeps_empty = first == last && (begin == end || mark.begin == mark.end);
    if (first < last || keeps_empty)
      part.marks.push_back({first - begin, last - begin, mark.source});
  }
  return part;
}

Text Text::rewritten(std::string other) const {
  Text result{std::move(other), marks, is_markup};
  for (Mark& mark : result.marks) mark = {0, result.bytes.size(), mark.source};
  return result;
}

std::vector<size_t> character_offsets(std::string_view text) {
  std::vector<size_t> offsets;
  for (size_t at = 0; at < text.size(); at += first_character(text.substr(at)).size) {
    offsets.push_back(at);
  }
  offsets.push_back(text.size());
  return offsets;
}

bool is_space(std::string_view character) { return trimmed(character).empty(); }

}  // namespace bevatron::jinja
