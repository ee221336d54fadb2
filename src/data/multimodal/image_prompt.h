#pragma once

#include <span>

#include "data/batch_source.h"
#include "data/chat/conversation.h"
#include "data/images/image_format.h"
#include "data/tokenizer.h"

namespace bevatron {

struct ImagePrompt {
  Sample sample;  ///< Ends where the answer begins.
  int32_t end_of_turn = 0;
};

/// `conversation`, which ends with a user's turn, as the model saw such turns in training. Images
/// that no marker places open the first user turn. There may be none.
ImagePrompt encode_image_prompt(const ImageFormat& format, const TokenizerSpec& tokenizer,
                                std::span<const Path> images, Conversation conversation);

/// A sample of `length` tokens, all trained, that holds as many blank tiles as fit: the most that
/// data can ask of a model. Its pixels are not allocated unless `with_pixels`.
Sample largest_image_sample(const ImageFormat& format, int64_t length, bool with_pixels);

}  // namespace bevatron
