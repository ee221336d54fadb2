#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "data/chat/chat_template.h"

namespace bevatron {

/// What stands for an image in a text.
inline constexpr std::string_view kImageMarker = "<image>";

/// One value each for red, green and blue.
using PerChannel = std::array<double, 3>;

/// How an image becomes tiles.
struct Tiling {
  int64_t tile_height = 448;  ///< In pixels.
  int64_t tile_width = 448;
  int64_t max_tiles = 1;   ///< Without the thumbnail. With 1, the whole image is one tile.
  bool thumbnail = false;  ///< An image of several tiles is followed by all of it in one.
  /// The image keeps its proportions and loses its margins, instead of being stretched. Only for
  /// one tile.
  bool center_crop = false;

  bool operator==(const Tiling&) const = default;
};

/// In the order of Pillow's numbers.
enum class ResizeFilter { nearest, lanczos, bilinear, bicubic, box, hamming };

inline constexpr int64_t kMaxResizedSide = 1 << 14;

/// What an image processor may do besides a bicubic resize to the tile. All but the filter is only
/// for one tile.
struct Resizing {
  ResizeFilter filter = ResizeFilter::bicubic;
  bool pad_to_square = false;  ///< First, with the colour of the normalisation's mean.
  /// What the image is stretched to, or with a centre crop covers, before its middle is cut out as
  /// the tile. 0 stands for the tile's own.
  int64_t height = 0;
  int64_t width = 0;

  bool operator==(const Resizing&) const = default;
};

/// Whether all are from 0 to 1.
inline bool is_colour(const PerChannel& values) {
  return std::ranges::min(values) >= 0 && std::ranges::max(values) <= 1;
}

/// All that turns images and text into a Sample. It travels with a checkpoint.
struct ImageFormat {
  Tiling tiling;
  int64_t patch = 14;
  PerChannel mean{0.5, 0.5, 0.5};  ///< Of values from 0 to 1.
  PerChannel deviation{0.5, 0.5, 0.5};
  int64_t embeddings_per_tile = 0;  ///< Without its tag.

  /// Tiles are preceded by "<tile_1>", "<tile_2>", ..., and an image's last by `last_tile_tag`.
  bool tile_tags = false;
  std::string last_tile_tag = "<tile_global_thumbnail>";
  std::string before_image;  ///< Text around each marker, such as "<Image>" and "</Image>".
  std::string after_image;

  /// A value of --tokenizer-prompt-format, or empty if `chat_template` writes the turns. The
  /// default template is the text as it is, after the tokenizer's start token.
  std::string prompt_format;
  ChatTemplate chat_template;

  std::optional<Resizing> resizing;  ///< Absent where it would be the default.

  bool operator==(const ImageFormat&) const = default;
};

/// Call visit(key, field) for each field, under its name in checkpoints.
void visit_fields(Tiling& tiling, auto& visit) {
  visit("tile_height", tiling.tile_height);
  visit("tile_width", tiling.tile_width);
  visit("max_tiles", tiling.max_tiles);
  visit("thumbnail", tiling.thumbnail);
  visit("center_crop", tiling.center_crop);
}

void visit_fields(Resizing& resizing, auto& visit) {
  visit("filter", resizing.filter);
  visit("pad_to_square", resizing.pad_to_square);
  visit("height", resizing.height);
  visit("width", resizing.width);
}

void visit_fields(ImageFormat& format, auto& visit) {
  visit("tiling", format.tiling);
  visit("patch", format.patch);
  visit("mean", format.mean);
  visit("deviation", format.deviation);
  visit("embeddings_per_tile", format.embeddings_per_tile);
  visit("tile_tags", format.tile_tags);
  visit("last_tile_tag", format.last_tile_tag);
  visit("before_image", format.before_image);
  visit("after_image", format.after_image);
  visit("prompt_format", format.prompt_format);
  visit("chat_template", format.chat_template);
  visit("resizing", format.resizing);
}

}  // namespace bevatron
