#pragma once

#include <cstdint>
#include <vector>

#include "base/numbers.h"

namespace bevatron {

/// 8-bit RGB pixels, row by row.
class Image {
 public:
  static constexpr int64_t kChannels = 3;
  /// Rows are padded to a multiple of this many pixels, so that vector code needs no remainder.
  static constexpr int64_t kBlock = 16;

  Image() = default;
  /// Black. One spare byte at the end lets any pixel be read as a 32-bit word.
  Image(int64_t width, int64_t height)
      : width_(width), height_(height), bytes_(stride() * height + 1) {}

  int64_t width() const { return width_; }
  int64_t height() const { return height_; }
  /// Bytes from one row to the next.
  int64_t stride() const { return round_up(width_, kBlock) * kChannels; }

  uint8_t* at(int64_t y, int64_t x = 0) { return bytes_.data() + y * stride() + x * kChannels; }
  const uint8_t* at(int64_t y, int64_t x = 0) const {
    return bytes_.data() + y * stride() + x * kChannels;
  }

 private:
  int64_t width_ = 0;
  int64_t height_ = 0;
  std::vector<uint8_t> bytes_;
};

}  // namespace bevatron
