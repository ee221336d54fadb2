#include "data/images/tiling.h"

#include <cmath>
#include <limits>

#include "base/error.h"
#include "data/images/decode.h"
#include "data/images/resize.h"

namespace bevatron {

TileGrid choose_grid(int64_t width, int64_t height, const Tiling& tiling) {
  // In double precision, as Python's: exact fractions would break some ties the other way.
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(b);
  };
  TileGrid best;
  double least = std::numeric_limits<double>::infinity();
  for (int64_t count = 1; count <= tiling.max_tiles; ++count) {
    const bool fills = 2 * width * height > tiling.tile_width * tiling.tile_height * count;
    for (int64_t cols = 1; cols <= count; ++cols) {
      if (count % cols != 0) continue;
      const double distance = std::abs(ratio(width, height) - ratio(cols, count / cols));
      if (distance < least || (distance == least && fills)) {
        least = distance;
        best = {cols, count / cols, tiling.thumbnail && count > 1};
      }
    }
  }
  return best;
}

Shape patches_shape(const ImageFormat& format) {
  const int64_t side = format.patch;
  return {format.tiling.tile_height / side * (format.tiling.tile_width / side),
          Image::kChannels * side * side};
}

TileCutter::TileCutter(const ImageFormat& format)
    : tiling_(format.tiling),
      resizing_(format.resizing.value_or(Resizing())),
      patch_(format.patch),
      pool_(DType::f32, patches_shape(format)) {
  for (size_t channel = 0; channel < values_.size(); ++channel) {
    if (resizing_.pad_to_square)
      padding_[channel] = static_cast<uint8_t>(format.mean[channel] * 255);
    const auto mean = static_cast<float>(format.mean[channel]);
    const auto deviation = static_cast<float>(format.deviation[channel]);
    for (size_t level = 0; level < values_[channel].size(); ++level) {
      values_[channel][level] = (static_cast<float>(level) / 255 - mean) / deviation;
    }
  }
}

void TileCutter::check(const Image& image) const {
  const int64_t side = std::max(image.width(), image.height());
  if (!resizing_.pad_to_square || side * side <= kMaxImagePixels) return;
  fail("padded to a square of {} a side, the image is past the limit of {} pixels; scale it down",
       format_count(side), format_count(kMaxImagePixels));
}

Image TileCutter::fit(const Image& image, ImageSize size) const {
  ImageSize scaled{std::max(resizing_.width, size.width), std::max(resizing_.height, size.height)};
  if (tiling_.center_crop) scaled = size_to_cover(image, scaled);
  return resize_and_crop(image, scaled, size, resizing_.filter);
}

std::vector<Tensor> TileCutter::cut(const Image& image, const TileGrid& grid) const {
  const int64_t width = tiling_.tile_width;
  const int64_t height = tiling_.tile_height;
  const ImageSize size{grid.cols * width, grid.rows * height};
  const Image whole =
      resizing_.pad_to_square ? fit(pad_to_square(image, padding_), size) : fit(image, size);
  std::vector<Tensor> tiles;
  for (int64_t row = 0; row < grid.rows; ++row) {
    for (int64_t col = 0; col < grid.cols; ++col) {
      tiles.push_back(patches_at(whole, row * height, col * width));
    }
  }
  if (grid.thumbnail)
    tiles.push_back(patches_at(resize(image, width, height, resizing_.filter), 0, 0));
  return tiles;
}

Tensor TileCutter::patches_at(const Image& image, int64_t top, int64_t left) const {
  const int64_t side = patch_;
  const int64_t per_row = tiling_.tile_width / side;
  const int64_t stride = image.stride();
  const Tensor patches = pool_.take();
  float* to = patches.data<float>();
  for (int64_t patch = 0; patch < patches.rows(); ++patch) {
    const uint8_t* corner = image.at(top + patch / per_row * side, left + patch % per_row * side);
    for (int64_t channel = 0; channel < Image::kChannels; ++channel) {
      const float* values = values_[channel].data();
      for (int64_t y = 0; y < side; ++y, to += side) {
        const uint8_t* levels = corner + y * stride + channel;
#pragma GCC unroll 8
        for (int64_t x = 0; x < side; ++x) to[x] = values[levels[x * Image::kChannels]];
      }
    }
  }
  return patches;
}

}  // namespace bevatron
