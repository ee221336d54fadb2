#pragma once

#include <vector>

#include "data/chat/conversation.h"
#include "data/tokenizer.h"

namespace bevatron {

/// Leaves one "<image>" in the user's turns for each image that is shown, and returns which image
/// each stands for. "<image-2>" picks the second; a lone image goes to every marker; images without
/// a marker open the first user turn. Markers that cannot be matched with images are an Error.
std::vector<size_t> place_images(Conversation& conversation, size_t image_count);

/// A tokenizer for which "<image>" is one token.
struct MarkerTokenizer {
  std::unique_ptr<Tokenizer> tokenizer;
  /// The tokenizer's own id for it, or else one past its last. It never reaches a model.
  int32_t marker = 0;
};

MarkerTokenizer make_marker_tokenizer(const TokenizerSpec& spec);

}  // namespace bevatron
