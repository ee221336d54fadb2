#pragma once

#include <array>
#include <vector>

#include "data/images/image.h"
#include "data/images/image_format.h"
#include "data/images/resize.h"
#include "data/images/tensor_pool.h"

namespace bevatron {

struct TileGrid {
  int64_t cols = 1;
  int64_t rows = 1;
  bool thumbnail = false;

  int64_t tiles() const { return cols * rows + (thumbnail ? 1 : 0); }
};

/// The grid whose shape is nearest to the image's. Of equally near ones it is the largest that the
/// image's pixels fill by more than half.
TileGrid choose_grid(int64_t width, int64_t height, const Tiling& tiling);

/// The shape of ImageTile::patches.
Shape patches_shape(const ImageFormat& format);

/// Thread-safe.
class TileCutter {
 public:
  explicit TileCutter(const ImageFormat& format);

  /// An Error if `cut` would take too much memory for the image.
  void check(const Image& image) const;
  /// The image stretched over the grid and cut row by row, and then its thumbnail, each in the form
  /// of ImageTile::patches.
  std::vector<Tensor> cut(const Image& image, const TileGrid& grid) const;

 private:
  Image fit(const Image& image, ImageSize size) const;
  Tensor patches_at(const Image& image, int64_t top, int64_t left) const;

  Tiling tiling_;
  Resizing resizing_;
  std::array<uint8_t, Image::kChannels> padding_{};
  int64_t patch_;
  std::array<std::array<float, 256>, Image::kChannels> values_{};  ///< Normalised, by level.
  TensorPool pool_;
};

}  // namespace bevatron
