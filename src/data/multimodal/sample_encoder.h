#pragma once

#include "data/images/tiling.h"
#include "data/multimodal/dialogue.h"
#include "data/multimodal/markers.h"
#include "data/multimodal/merge.h"

namespace bevatron {

/// The most tokens that a sample keeps.
struct SampleLimits {
  int64_t merged = 0;
  int64_t text = 0;  ///< With each image as one. 0 is no limit.
};

struct EncodedDialogue {
  Sample sample;
  bool is_cut = false;  ///< The limits have taken part of its answers.
};

/// Words and images to a Sample. Thread-safe.
class SampleEncoder {
 public:
  SampleEncoder(ImageFormat format, const TokenizerSpec& tokenizer);

  /// A sample with nothing to learn is an Error. So is a broken image, even without pixels, so that
  /// all ranks agree on it.
  EncodedDialogue encode(const Dialogue& dialogue, const SampleLimits& limits,
                         bool with_pixels) const;
  /// `conversation` has a marker for each image. The sample ends where the answer begins. One
  /// that is longer than `context` gets no pixels.
  Sample encode_prompt(const Conversation& conversation, std::span<const Image> images,
                       int64_t context = INT64_MAX) const;

  int32_t end_of_turn() const { return turns_->end_of_turn(); }

 private:
  Conversation with_image_tags(Conversation conversation) const;
  /// The grids with the most tiles that take at most `room` tokens, or else those of one tile.
  std::vector<TileGrid> fitting_grids(std::span<const Image> images, int64_t room) const;
  Sample merge(const MarkedText& text, std::span<const TileGrid> grids, int64_t max_length) const;
  void add_pixels(std::span<const Image> images, std::span<const TileGrid> grids,
                  Sample& sample) const;

  ImageFormat format_;
  TileCutter cutter_;
  MarkerTokenizer words_;
  std::unique_ptr<TurnEncoder> turns_;
  TileLayout layout_;
};

}  // namespace bevatron
