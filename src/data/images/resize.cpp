#include "data/images/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "data/images/filter.h"

namespace bevatron {
namespace {

/// Keys's cubic, with a = -0.5. Here and below, the order of the arithmetic is Pillow's.
double cubic(double x) {
  constexpr double kA = -0.5;
  x = std::abs(x);
  if (x < 1) return ((kA + 2) * x - (kA + 3)) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * kA : 0;
}

/// One side of an image: scaled from `input` to `scaled` lines, of which the middle `kept` stay.
struct Side {
  int64_t input;
  int64_t scaled;
  int64_t kept;

  bool changes() const { return scaled != input || kept != input; }
};

Filter bicubic_filter(const Side& side) {
  const double scale = static_cast<double>(side.input) / static_cast<double>(side.scaled);
  const double widening = std::max(scale, 1.0);
  const double narrowing = 1 / widening;
  const int64_t margin = (side.scaled - side.kept) / 2;
  Filter filter;
  std::vector<double> weights;
  for (int64_t line = margin; line < margin + side.kept; ++line) {
    const double center = (static_cast<double>(line) + 0.5) * scale;
    const auto edge = [&](double reach) {
      return std::clamp<int64_t>(std::floor(center + reach + 0.5), 0, side.input);
    };
    const int64_t first = edge(-2 * widening);
    weights.clear();
    double sum = 0;
    for (int64_t tap = first, end = edge(2 * widening); tap < end; ++tap) {
      sum += weights.emplace_back(cubic((static_cast<double>(tap) - center + 0.5) * narrowing));
    }
    filter.lines.push_back({first, std::ssize(filter.weights), std::ssize(weights)});
    for (const double weight : weights) {
      const double fixed = weight / sum * (1 << Filter::kFractionBits);
      filter.weights.push_back(static_cast<int32_t>(fixed + std::copysign(0.5, fixed)));
    }
  }
  return filter;
}

Image resize_height(const Image& image, const Side& side) {
  Image result(image.width(), side.kept);
  apply_filter(bicubic_filter(side), image.at(0), result.at(0), image.stride(), image.stride());
  return result;
}

/// Turns each strip of rows on its side, so that a column's pixels fill vectors as a row's do.
Image resize_width(const Image& image, const Side& side) {
  constexpr int64_t kPixel = Image::kChannels;
  constexpr int64_t kColumn = Image::kBlock * kPixel;
  constexpr int64_t kStride = 64;  // With room for a pixel that is copied as a 32-bit word.
  const Filter filter = bicubic_filter(side);
  Image result(side.kept, image.height());
  std::vector<uint8_t> columns(image.width() * kStride);
  std::vector<uint8_t> filtered(side.kept * kStride);
  for (int64_t top = 0; top < image.height(); top += Image::kBlock) {
    const int64_t rows = std::min(Image::kBlock, image.height() - top);
    const uint8_t* strip = image.at(top);
    const int64_t stride = image.stride();
    for (int64_t x = 0; x < side.input; ++x) {
      uint8_t* column = columns.data() + x * kStride;
      for (int64_t y = 0; y < rows; ++y) {
        std::memcpy(column + y * kPixel, strip + y * stride + x * kPixel, 4);
      }
    }
    apply_filter(filter, columns.data(), filtered.data(), kColumn, kStride);
    for (int64_t y = 0; y < rows; ++y) {
      uint8_t* row = result.at(top + y);
      const uint8_t* from = filtered.data() + y * kPixel;
      // A fourth byte lands on the pixel that is written next, or on padding.
      for (int64_t x = 0, width = side.kept; x < width; ++x) {
        std::memcpy(row + x * kPixel, from + x * kStride, 4);
      }
    }
  }
  return result;
}

/// Each pass rounds to 8 bits, so their order shows in the result.
Image resample(const Image& image, const Side& width, const Side& height) {
  if (!height.changes()) return width.changes() ? resize_width(image, width) : image;
  if (!width.changes()) return resize_height(image, height);
  if (height.input > 100 * width.input && height.scaled < height.input) {
    return resize_width(resize_height(image, height), width);
  }
  return resize_height(resize_width(image, width), height);
}

}  // namespace

Image resize(const Image& image, int64_t width, int64_t height) {
  return resample(image, {image.width(), width, width}, {image.height(), height, height});
}

Image resize_and_crop(const Image& image, int64_t width, int64_t height) {
  return resample(
      image, {image.width(), std::max(width, height * image.width() / image.height()), width},
      {image.height(), std::max(height, width * image.height() / image.width()), height});
}

}  // namespace bevatron
