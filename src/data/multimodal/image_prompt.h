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

}  // namespace bevatron
