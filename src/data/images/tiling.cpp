#include "data/images/tiling.h"

#include <array>
#include <cmath>
#include <limits>

#include "data/images/resize.h"

namespace bevatron {
namespace {

class TileCutter {
 public:
  explicit TileCutter(const ImageFormat& format) : format_(format) {
    for (size_t channel = 0; channel < values_.size(); ++channel) {
      const auto mean = static_cast<float>(format.mean[channel]);
      const auto deviation = static_cast<float>(format.deviation[channel]);
      for (size_t level = 0; level < values_[channel].size(); ++level) {
        values_[channel][level] = (static_cast<float>(level) / 255 - mean) / deviation;
      }
    }
  }

  /// The tile whose first pixel is at `top` and `left`.
  Tensor cut(const Image& image, int64_t top, int64_t left) const {
    const int64_t side = format_.patch;
    const int64_t per_row = format_.tiling.tile_width / side;
    const Tensor patches = Tensor::on_host(DType::f32, patches_shape(format_));
    for (int64_t patch = 0; patch < patches.rows(); ++patch) {
      float* red = patches.data<float>(patch);
      float* green = red + side * side;
      float* blue = green + side * side;
      for (int64_t y = 0; y < side; ++y) {
        const uint8_t* pixel =
            image.at(top + patch / per_row * side + y, left + patch % per_row * side);
        for (int64_t x = 0; x < side; ++x, pixel += Image::kChannels) {
          *red++ = values_[0][pixel[0]];
          *green++ = values_[1][pixel[1]];
          *blue++ = values_[2][pixel[2]];
        }
      }
    }
    return patches;
  }

 private:
  const ImageFormat& format_;
  std::array<std::array<float, 256>, Image::kChannels> values_{};  ///< Normalised, by level.
};

}  // namespace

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

std::vector<Tensor> cut_tiles(const Image& image, const TileGrid& grid, const ImageFormat& format) {
  const int64_t width = format.tiling.tile_width;
  const int64_t height = format.tiling.tile_height;
  const Image whole = format.tiling.center_crop
                          ? resize_and_crop(image, grid.cols * width, grid.rows * height)
                          : resize(image, grid.cols * width, grid.rows * height);
  const TileCutter cutter(format);
  std::vector<Tensor> tiles;
  for (int64_t row = 0; row < grid.rows; ++row) {
    for (int64_t col = 0; col < grid.cols; ++col) {
      tiles.push_back(cutter.cut(whole, row * height, col * width));
    }
  }
  if (grid.thumbnail) tiles.push_back(cutter.cut(resize(image, width, height), 0, 0));
  return tiles;
}

Shape patches_shape(const ImageFormat& format) {
  const int64_t side = format.patch;
  return {format.tiling.tile_height / side * (format.tiling.tile_width / side),
          Image::kChannels * side * side};
}

}  // namespace bevatron
