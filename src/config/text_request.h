#pragma once

#include "config/configs.h"
#include "infer/generation.h"

namespace bevatron {

/// What generate() needs to continue a configuration's prompt, or to answer its conversation.
struct TextRequest {
  std::vector<int32_t> prompt;
  Generation generation;
};

TextRequest text_request(const GenerateConfig& config, const Tokenizer& tokenizer);

/// Refuses a prompt, called `name`, that the model cannot see whole. An answer, unlike plain text,
/// must end before its question would leave the context.
void fit_to_context(TextRequest& request, const GenerateConfig& config, std::string_view name);

}  // namespace bevatron
