#include "data/multimodal/markers.h"

#include <algorithm>
#include <charconv>
#include <numeric>

#include "base/error.h"
#include "data/images/image_format.h"

namespace bevatron {
namespace {

/// Turns each "<image-N>" into a plain marker, and adds its image to `picked`.
void resolve_numbered(std::string& text, size_t image_count, std::vector<size_t>& picked) {
  constexpr std::string_view kOpening = "<image-";
  for (size_t at = text.find(kOpening); at != text.npos; at = text.find(kOpening, at + 1)) {
    size_t number = 0;
    const auto [end, error] =
        std::from_chars(text.data() + at + kOpening.size(), text.data() + text.size(), number);
    if (error != std::errc() || *end != '>') continue;
    if (number < 1 || number > image_count) {
      fail("<image-{}> picks none of the {} images, which count from 1", number, image_count);
    }
    picked.push_back(number - 1);
    text.replace(at, end + 1 - text.data() - at, kImageMarker);
  }
}

size_t count_markers(std::string_view text) {
  size_t count = 0;
  for (size_t at = text.find(kImageMarker); at != text.npos; at = text.find(kImageMarker, at + 1)) {
    ++count;
  }
  return count;
}

}  // namespace

std::vector<size_t> place_images(Conversation& conversation, size_t image_count) {
  std::vector<size_t> shown;
  size_t markers = 0;
  for (ChatTurn& turn : conversation) {
    if (turn.role == Role::user) {
      resolve_numbered(turn.content, image_count, shown);
      markers += count_markers(turn.content);
    } else if (count_markers(turn.content) > 0) {
      fail("{} stands in a turn that is not the user's", kImageMarker);
    }
  }
  if (shown.empty()) {
    shown.resize(image_count);
    std::iota(shown.begin(), shown.end(), 0);
  }
  if (shown.size() == 1 && markers > 1) shown.resize(markers, size_t{shown[0]});
  if (markers > shown.size()) {
    fail("the text has {} {} markers for {} images", markers, kImageMarker, shown.size());
  }
  if (markers < shown.size()) {
    const auto first = std::ranges::find(conversation, Role::user, &ChatTurn::role);
    if (first == conversation.end()) fail("there is no user's turn to hold the image");
    first->content.insert(0, "\n");
    for (; markers < shown.size(); ++markers) first->content.insert(0, kImageMarker);
  }
  return shown;
}

}  // namespace bevatron
