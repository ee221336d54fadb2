#include "data/images/orientation.h"

#include <algorithm>
#include <cstring>

namespace bevatron {

int exif_orientation(std::string_view exif) {
  constexpr size_t kOrientationTag = 0x112;
  constexpr size_t kEntryBytes = 12;
  constexpr size_t kLongType = 4;
  if (exif.starts_with(kExifHeader)) exif.remove_prefix(kExifHeader.size());
  const bool little_endian = exif.starts_with("II");
  if (!little_endian && !exif.starts_with("MM")) return 1;
  const auto number = [&](size_t at, size_t size) {
    size_t value = 0;
    for (size_t byte = 0; byte < size && at + size <= exif.size(); ++byte) {
      value =
          value << 8 | static_cast<uint8_t>(exif[at + (little_endian ? size - 1 - byte : byte)]);
    }
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t entry = 0; entry < number(directory, 2); ++entry) {
    const size_t at = directory + 2 + entry * kEntryBytes;
    if (number(at, 2) != kOrientationTag) continue;
    const size_t value = number(at + 8, number(at + 2, 2) == kLongType ? 4 : 2);
    return value >= 1 && value <= 8 ? static_cast<int>(value) : 1;
  }
  return 1;
}

Image upright(Image stored, int orientation) {
  if (orientation == 1) return stored;
  const bool transposed = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom =
      orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const uint8_t* corner =
      stored.at(from_bottom ? stored.height() - 1 : 0, from_right ? stored.width() - 1 : 0);
  int64_t across = from_right ? -Image::kChannels : Image::kChannels;
  int64_t down = from_bottom ? -stored.stride() : stored.stride();
  if (transposed) std::swap(across, down);

  Image shown =
      transposed ? Image(stored.height(), stored.width()) : Image(stored.width(), stored.height());
  constexpr int64_t kBand = 64;  // Columns at a time, so that the rows being read stay in cache.
  for (int64_t first = 0; first < shown.width(); first += kBand) {
    const int64_t count = std::min(kBand, shown.width() - first);
    for (int64_t y = 0; y < shown.height(); ++y) {
      uint8_t* to = shown.at(y, first);
      const uint8_t* from = corner + y * down + first * across;
      for (int64_t x = 0; x < count; ++x) {
        std::memcpy(to + x * Image::kChannels, from + x * across, Image::kChannels);
      }
    }
  }
  return shown;
}

}  // namespace bevatron
