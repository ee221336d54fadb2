#pragma once

#include <span>
#include <vector>

#include "data/batch_source.h"
#include "data/multimodal/turn_encoder.h"

namespace bevatron {

/// The tokens that take the place of an image's marker.
struct TileLayout {
  int32_t marker = 0;
  int64_t embeddings_per_tile = 0;
  /// Empty, or the ids before an image's first, second, ... tile and, at the end, before its last.
  std::vector<std::vector<int32_t>> tags;

  std::span<const int32_t> tag(int64_t tile, int64_t tile_count) const;
  /// Of an image with that many tiles, tags included.
  int64_t length(int64_t tile_count) const;
};

/// The tags of `format`, each tokenized alone.
TileLayout tile_layout(const ImageFormat& format, const Tokenizer& tokenizer, int32_t marker);

/// Replaces marker n by `tile_counts[n]` tiles, each its tag and then tokens 0 for its embeddings,
/// and cuts the result to `max_length`. The loss is off at an image and at the token before it. The
/// tiles have no pixels yet.
Sample merge_images(const MarkedText& text, std::span<const int64_t> tile_counts,
                    const TileLayout& layout, int64_t max_length);

}  // namespace bevatron
