#include "data/multimodal/sample_encoder.h"

#include <algorithm>
#include <limits>

#include "data/images/decode.h"
#include "data/tokenizers/spelling.h"

namespace bevatron {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int32_t>::max();
/// Megatron's steps for the tile limit of a long dialogue, and the tokens that it keeps spare.
constexpr std::array<int64_t, 6> kTileLimits{12, 8, 6, 4, 2, 1};
constexpr int64_t kSpareTokens = 4;

/// All images of a sample together may have the pixels of one.
std::vector<Image> decode_all(std::span<const std::string_view> files) {
  std::vector<Image> images;
  int64_t pixels = 0;
  for (const std::string_view file : files) {
    const Image& image = images.emplace_back(decode_image(file));
    pixels += image.width() * image.height();
    if (pixels > kMaxImagePixels) {
      fail("the images have over {} pixels together", format_count(kMaxImagePixels));
    }
  }
  return images;
}

/// The tokens that merge_images gives a loss, if it cuts nothing.
int64_t count_labels(const MarkedText& text, int32_t marker) {
  int64_t count = 0;
  for (size_t at = 1; at < text.ids.size(); ++at) {
    count += text.trained[at] && text.ids[at] != marker && text.ids[at - 1] != marker ? 1 : 0;
  }
  return count;
}

}  // namespace

SampleEncoder::SampleEncoder(ImageFormat format, const TokenizerSpec& tokenizer)
    : format_(std::move(format)),
      cutter_(format_),
      words_(make_marker_tokenizer(tokenizer)),
      turns_(make_turn_encoder(format_, *words_.tokenizer)),
      layout_(tile_layout(format_, *words_.tokenizer, words_.marker)) {}

EncodedDialogue SampleEncoder::encode(const Dialogue& dialogue, const SampleLimits& limits,
                                      bool with_pixels) const {
  const int64_t max_length = limits.merged;
  MarkedText text = turns_->encode(with_image_tags(dialogue.turns), dialogue.instructed);
  const std::vector<Image> images = decode_all(dialogue.image_files);
  const std::vector<TileGrid> grids =
      fitting_grids(images, dialogue.yields_tiles ? max_length - std::ssize(text.ids) - kSpareTokens
                                                  : kUnlimited);
  const int64_t answer_tokens = count_labels(text, words_.marker);
  if (limits.text > 0 && std::ssize(text.ids) > limits.text) {
    text.ids.resize(limits.text + 1);  // The last is only a label.
  }
  Sample sample = merge(text, grids, max_length);
  const int64_t kept = std::ranges::count(sample.loss_mask, 1.0F);
  if (kept == 0) {
    if (std::ranges::count(text.trained, true) == 0) fail("there is no answer to learn");
    fail("no answer begins within --decoder-seq-length {}{}", max_length,
         limits.text > 0 ? fmt::format(" and --dataloader-seq-length {}", limits.text) : "");
  }
  if (with_pixels) add_pixels(images, grids, sample);
  return {std::move(sample), kept < answer_tokens};
}

Sample SampleEncoder::encode_prompt(const Conversation& conversation, std::span<const Image> images,
                                    int64_t context) const {
  MarkedText text{turns_->encode_prompt(with_image_tags(conversation))};
  text.trained.resize(text.ids.size());
  const std::vector<TileGrid> grids = fitting_grids(images, kUnlimited);
  Sample sample = merge(text, grids, kUnlimited);
  if (std::ssize(sample.tokens) <= context) add_pixels(images, grids, sample);
  return sample;
}

Conversation SampleEncoder::with_image_tags(Conversation conversation) const {
  const std::string tagged = format_.before_image + std::string(kImageMarker) + format_.after_image;
  for (ChatTurn& turn : conversation)
    turn.content = replace_all(turn.content, kImageMarker, tagged);
  return conversation;
}

std::vector<TileGrid> SampleEncoder::fitting_grids(std::span<const Image> images,
                                                   int64_t room) const {
  for (const Image& image : images) cutter_.check(image);
  for (Tiling tiling = format_.tiling;;) {
    std::vector<TileGrid> grids;
    int64_t length = 0;
    for (const Image& image : images) {
      grids.push_back(choose_grid(image.width(), image.height(), tiling));
      length += layout_.length(grids.back().tiles());
    }
    if (length <= room || tiling.max_tiles <= 1) return grids;
    tiling.max_tiles = *std::ranges::upper_bound(kTileLimits, tiling.max_tiles, std::greater());
  }
}

Sample SampleEncoder::merge(const MarkedText& text, std::span<const TileGrid> grids,
                            int64_t max_length) const {
  std::vector<int64_t> tile_counts(grids.size());
  std::ranges::transform(grids, tile_counts.begin(), &TileGrid::tiles);
  return merge_images(text, tile_counts, layout_, max_length);
}

void SampleEncoder::add_pixels(std::span<const Image> images, std::span<const TileGrid> grids,
                               Sample& sample) const {
  auto tile = sample.tiles.begin();
  for (size_t image = 0; image < images.size() && tile != sample.tiles.end(); ++image) {
    for (Tensor& patches : cutter_.cut(images[image], grids[image])) {
      if (tile != sample.tiles.end()) (tile++)->patches = std::move(patches);
    }
  }
}

}  // namespace bevatron
