#include <array>

#include "data/images/decode.h"
#include "data/images/orientation.h"
#include "data/images/resize.h"
#include "data/images/tiling.h"
#include "support/files.h"
#include "support/images.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

using namespace std::string_view_literals;
using Levels = std::vector<int>;

std::string fixture(std::string_view name) {
  return contents_of(source_path("tests/fixtures/images") / name);
}

Levels reds(const Image& image) {
  Levels levels;
  for (int64_t y = 0; y < image.height(); ++y) {
    for (int64_t x = 0; x < image.width(); ++x) levels.push_back(*image.at(y, x));
  }
  return levels;
}

Image image_of(int64_t width, const Levels& levels) {
  Image image(width, std::ssize(levels) / width);
  for (int64_t at = 0; at < std::ssize(levels); ++at)
    *image.at(at / width, at % width) = levels[at];
  return image;
}

TEST(Decoding, ShowsOnePictureWhateverItsEncoding) {
  constexpr int kQuarters[2][2][3] = {{{255, 0, 0}, {0, 255, 0}}, {{0, 0, 255}, {255, 255, 255}}};
  for (const std::string_view name :
       {"plain.jpg", "progressive.jpg", "cmyk.jpg", "turned.jpg", "palette.png", "clear.png",
        "turned.png", "clear.webp", "turned.webp"}) {
    const Image image = decode_image(fixture(name));
    ASSERT_EQ(std::pair(image.width(), image.height()), std::pair(32L, 16L)) << name;
    for (int at = 0; at < 16 * 32 * 3; ++at) {
      const int y = at / 96;
      const int x = at / 3 % 32;
      const int expected = kQuarters[y / 8][x / 16][at % 3];
      ASSERT_NEAR(image.at(y, x)[at % 3], expected, name.ends_with("jpg") ? 2 : 0)
          << name << " at " << x << ", " << y;
    }
  }
}

TEST(Decoding, ScalesSixteenBitsAndBlendsAlphaOnWhite) {
  EXPECT_EQ(reds(decode_image(png_file(3, 1, 16, 0, "\0\x00\xFF\x80\x80\xFF\xFF"sv))),
            (Levels{1, 128, 255}));
  EXPECT_EQ(reds(decode_image(png_file(3, 1, 8, 4, "\0\x10\x00\x00\x33\x10\xFF"sv))),
            (Levels{255, 204, 16}));
}

TEST(Decoding, RefusesEveryFileThatLacksPixels) {
  for (const std::string_view name : {"plain.jpg", "progressive.jpg", "clear.png", "clear.webp"}) {
    const std::string bytes = fixture(name);
    const size_t trailer = name.ends_with("png") ? 24 : 4;
    for (size_t size = 0; size + trailer < bytes.size(); ++size) {
      EXPECT_THROW(decode_image(bytes.substr(0, size)), Error) << name << " cut to " << size;
    }
  }
  const std::string jpeg = fixture("plain.jpg");
  EXPECT_EQ(reds(decode_image(jpeg.substr(0, jpeg.size() - 2))), reds(decode_image(jpeg)));
  EXPECT_TRUE(mentions(error_of([] { decode_image("GIF89a"); }), {"not JPEG, PNG or WebP"}));
}

TEST(Decoding, RefusesTooManyPixelsByTheHeaderAlone) {
  EXPECT_TRUE(mentions(error_of([] { decode_image(png_file(20000, 20000, 8, 2, "")); }),
                       {"20000 x 20000", "178,956,970"}));
}

TEST(Orientation, HasEightCases) {
  const std::array<Levels, 8> shown{
      Levels{1, 2, 3, 4, 5, 6}, {3, 2, 1, 6, 5, 4}, {6, 5, 4, 3, 2, 1}, {4, 5, 6, 1, 2, 3},
      {1, 4, 2, 5, 3, 6},       {4, 1, 5, 2, 6, 3}, {6, 3, 5, 2, 4, 1}, {3, 6, 2, 5, 1, 4}};
  for (int orientation = 1; orientation <= 8; ++orientation) {
    const Image image = upright(image_of(3, shown[0]), orientation);
    EXPECT_EQ(image.width(), orientation < 5 ? 3 : 2);
    EXPECT_EQ(reds(image), shown[orientation - 1]) << orientation;
  }
}

TEST(Orientation, IsReadInBothByteOrdersAndIsUprightIfDamaged) {
  const std::string_view little = "II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x08\0\0\0"sv;
  EXPECT_EQ(exif_orientation(little), 8);
  EXPECT_EQ(exif_orientation("MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x03\0\0"sv), 3);
  EXPECT_EQ(exif_orientation(little.substr(0, 19)), 1);
  EXPECT_EQ(exif_orientation("II*\0\xFF\xFF\xFF\xFF"sv), 1);
}

// The expected levels are Pillow's.
TEST(Resize, RoundsAndClampsAsPillowDoes) {
  const Levels edge{0, 0, 255, 255, 40, 90};
  const Levels wider{0, 0, 0, 99, 248, 255, 249, 120, 34, 70, 94};
  const Levels narrower{0, 179, 192, 62};
  EXPECT_EQ(reds(resize(image_of(6, edge), 11, 1)), wider);
  EXPECT_EQ(reds(resize(image_of(1, edge), 1, 11)), wider);
  EXPECT_EQ(reds(resize(image_of(6, edge), 4, 1)), narrower);
  EXPECT_EQ(reds(resize_and_crop(image_of(6, edge), {6, 1}, {2, 1}, ResizeFilter::bicubic)),
            (Levels{255, 255}));
}

TEST(Tiling, TakesTheNearestShapeAndMoreTilesOnlyForMorePixels) {
  const auto grid = [](int64_t width, int64_t height) {
    const TileGrid chosen = choose_grid(width, height, {100, 100, 6, true});
    return std::array{chosen.cols, chosen.rows, chosen.tiles()};
  };
  EXPECT_EQ(grid(141, 141), (std::array{1L, 1L, 1L}));
  EXPECT_EQ(grid(142, 142), (std::array{2L, 2L, 5L}));
  EXPECT_EQ(grid(30, 20), (std::array{3L, 2L, 7L}));
  EXPECT_EQ(grid(1, 5000), (std::array{1L, 6L, 7L}));
}

TEST(Tiling, CutsRowByRowIntoNormalisedPatches) {
  const Image image = decode_image(png_file(12, 8, 1));
  const ImageFormat format{
      .tiling = {4, 4, 6}, .patch = 2, .mean = {0.1, 0.2, 0.3}, .deviation = {0.5, 1, 2}};
  const std::vector<Tensor> tiles = TileCutter(format).cut(image, {3, 2});
  ASSERT_EQ(tiles.size(), 6);
  ASSERT_EQ(tiles[0].shape(), (Shape{4, 12}));
  for (int at = 0; at < 8 * 12 * 3; ++at) {
    const int y = at / 36;
    const int x = at / 3 % 12;
    const int channel = at % 3;
    const float* patch = tiles[y / 4 * 3 + x / 4].data<float>(y % 4 / 2 * 2 + x % 4 / 2);
    EXPECT_NEAR(
        patch[channel * 4 + y % 2 * 2 + x % 2],
        (image.at(y, x)[channel] / 255.0 - format.mean[channel]) / format.deviation[channel], 1e-6);
  }
}

}  // namespace
}  // namespace bevatron::test
