#include "data/images/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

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

double sinc(double x) {
  if (x == 0) return 1;
  x *= std::numbers::pi;
  return std::sin(x) / x;
}

double lanczos(double x) { return -3 <= x && x < 3 ? sinc(x) * sinc(x / 3) : 0; }
double triangle(double x) { return std::max(1 - std::abs(x), 0.0); }
double box(double x) { return -0.5 < x && x <= 0.5 ? 1 : 0; }

double hamming(double x) {
  x = std::abs(x);
  if (x == 0) return 1;
  return x < 1 ? sinc(x) * (0.54F + 0.46F * std::cos(x * std::numbers::pi)) : 0;
}

struct Kernel {
  double (*weight)(double);
  double reach;  ///< In pixels, where the image does not shrink.
};

Kernel kernel_of(ResizeFilter filter) {
  switch (filter) {
    case ResizeFilter::lanczos: return {lanczos, 3};
    case ResizeFilter::bilinear: return {triangle, 1};
    case ResizeFilter::box: return {box, 0.5};
    case ResizeFilter::hamming: return {hamming, 1};
    default: return {cubic, 2};
  }
}

/// One side of an image: scaled from `input` to `scaled` lines, of which the middle `kept` stay.
struct Side {
  int64_t input;
  int64_t scaled;
  int64_t kept;
  ResizeFilter filter;

  bool changes() const { return scaled != input || kept != input; }
  double scale() const { return static_cast<double>(input) / static_cast<double>(scaled); }
  int64_t margin() const { return (scaled - kept) / 2; }
};

Filter nearest_filter(const Side& side) {
  const int64_t margin = side.margin();
  Filter filter{.weights = {1 << Filter::kFractionBits}};
  double center = side.scale() * 0.5;
  for (int64_t line = 0; line < margin + side.kept; ++line, center += side.scale()) {
    if (line < margin) continue;
    filter.lines.push_back({std::min(static_cast<int64_t>(center), side.input - 1), 0, 1});
  }
  return filter;
}

Filter filter_for(const Side& side) {
  if (side.filter == ResizeFilter::nearest) return nearest_filter(side);
  const Kernel kernel = kernel_of(side.filter);
  const double scale = side.scale();
  const double widening = std::max(scale, 1.0);
  const double narrowing = 1 / widening;
  const int64_t margin = side.margin();
  Filter filter;
  std::vector<double> weights;
  for (int64_t line = margin; line < margin + side.kept; ++line) {
    const double center = (static_cast<double>(line) + 0.5) * scale;
    const auto edge = [&](double reach) {
      return std::clamp<int64_t>(std::floor(center + reach + 0.5), 0, side.input);
    };
    const int64_t first = edge(-kernel.reach * widening);
    weights.clear();
    double sum = 0;
    for (int64_t tap = first, end = edge(kernel.reach * widening); tap < end; ++tap) {
      sum += weights.emplace_back(
          kernel.weight((static_cast<double>(tap) - center + 0.5) * narrowing));
    }
    filter.lines.push_back({first, std::ssize(filter.weights), std::ssize(weights)});
    for (const double weight : weights) {
      const double fixed = (sum != 0 ? weight / sum : weight) * (1 << Filter::kFractionBits);
      filter.weights.push_back(static_cast<int32_t>(fixed + std::copysign(0.5, fixed)));
    }
  }
  return filter;
}

Image resize_height(const Image& image, const Side& side) {
  Image result(image.width(), side.kept);
  apply_filter(filter_for(side), image.at(0), result.at(0), image.stride(), image.stride());
  return result;
}

/// Turns each strip of rows on its side, so that a column's pixels fill vectors as a row's do.
Image resize_width(const Image& image, const Side& side) {
  constexpr int64_t kPixel = Image::kChannels;
  constexpr int64_t kColumn = Image::kBlock * kPixel;
  constexpr int64_t kStride = 64;  // With room for a pixel that is copied as a 32-bit word.
  const Filter filter = filter_for(side);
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

Image resize(const Image& image, int64_t width, int64_t height, ResizeFilter filter) {
  return resize_and_crop(image, {width, height}, {width, height}, filter);
}

ImageSize size_to_cover(const Image& image, ImageSize area) {
  return {std::max(area.width, area.height * image.width() / image.height()),
          std::max(area.height, area.width * image.height() / image.width())};
}

Image resize_and_crop(const Image& image, ImageSize scaled, ImageSize kept, ResizeFilter filter) {
  return resample(image, {image.width(), scaled.width, kept.width, filter},
                  {image.height(), scaled.height, kept.height, filter});
}

Image pad_to_square(const Image& image, std::array<uint8_t, Image::kChannels> colour) {
  const int64_t side = std::max(image.width(), image.height());
  Image square(side, side);
  for (int64_t x = 0; x < side; ++x) std::ranges::copy(colour, square.at(0, x));
  for (int64_t y = 1; y < side; ++y) std::memcpy(square.at(y), square.at(0), square.stride());
  for (int64_t y = 0; y < image.height(); ++y) {
    std::memcpy(square.at((side - image.height()) / 2 + y, (side - image.width()) / 2), image.at(y),
                image.width() * Image::kChannels);
  }
  return square;
}

}  // namespace bevatron
