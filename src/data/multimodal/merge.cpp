#include "data/multimodal/merge.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace bevatron {

std::span<const int32_t> TileLayout::tag(int64_t tile, int64_t tile_count) const {
  if (tags.empty()) return {};
  return tile + 1 == tile_count ? tags.back() : tags.at(tile);
}

int64_t TileLayout::length(int64_t tile_count) const {
  int64_t length = tile_count * embeddings_per_tile;
  for (int64_t tile = 0; tile < tile_count; ++tile) length += std::ssize(tag(tile, tile_count));
  return length;
}

TileLayout tile_layout(const ImageFormat& format, const Tokenizer& tokenizer, int32_t marker) {
  TileLayout layout{marker, format.embeddings_per_tile};
  if (!format.tile_tags) return layout;
  for (int64_t tile = 1; tile <= format.tiling.max_tiles; ++tile) {
    tokenizer.encode(fmt::format("<tile_{}>", tile), layout.tags.emplace_back());
  }
  tokenizer.encode(format.last_tile_tag, layout.tags.emplace_back());
  return layout;
}

Sample merge_images(const MarkedText& text, std::span<const int64_t> tile_counts,
                    const TileLayout& layout, int64_t max_length) {
  if (const auto markers = std::ranges::count(text.ids, layout.marker);
      markers != std::ssize(tile_counts)) {
    fail("the text has {} {} tokens for {} images", markers, kImageMarker, tile_counts.size());
  }
  Sample sample;
  std::vector<int32_t>& tokens = sample.tokens;
  const auto add_image = [&](int64_t tile_count) {
    for (int64_t tile = 0; tile < tile_count; ++tile) {
      const std::span<const int32_t> tag = layout.tag(tile, tile_count);
      tokens.insert(tokens.end(), tag.begin(), tag.end());
      const int64_t kept = std::min(layout.embeddings_per_tile, max_length - std::ssize(tokens));
      if (kept > 0) {
        sample.tiles.push_back({.first_token = static_cast<int32_t>(tokens.size()),
                                .token_count = static_cast<int32_t>(kept)});
      }
      tokens.resize(tokens.size() + layout.embeddings_per_tile);
    }
    sample.loss_mask.resize(tokens.size());
  };
  auto next_count = tile_counts.begin();
  // One token past the cut is the last label.
  for (size_t at = 0; at < text.ids.size() && std::ssize(tokens) <= max_length; ++at) {
    if (text.ids[at] == layout.marker) {
      add_image(*next_count++);
      continue;
    }
    const size_t next = at + 1;
    tokens.push_back(text.ids[at]);
    const bool trained =
        next < text.ids.size() && text.trained[next] && text.ids[next] != layout.marker;
    sample.loss_mask.push_back(trained ? 1 : 0);
  }
  if (!tokens.empty()) sample.labels.assign(tokens.begin() + 1, tokens.end());
  const int64_t length = std::min(std::ssize(tokens), max_length);
  tokens.resize(length);
  sample.labels.resize(length);
  sample.loss_mask.resize(length);
  sample.positions.resize(length);
  std::iota(sample.positions.begin(), sample.positions.end(), 0);
  return sample;
}

}  // namespace bevatron
