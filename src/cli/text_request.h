#pragma once

#include "cli/config/configs.h"
#include "train/generation.h"

namespace bevatron {

/// What generate() needs to continue a configuration's prompt, or to answer its conversation.
struct TextRequest {
  std::vector<int32_t> prompt;
  Generation generation;
};

TextRequest text_request(const GenerateConfig& config, const Tokenizer& tokenizer);

}  // namespace bevatron
